"""An image as a row holds it: a place in a file of pixels, which workers map and never copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from raymerge.errors import RaymergeError
from raymerge.storage.driver import reach


@dataclass(frozen=True)
class Album:
    #: Bytes, by image, channel, row and column. Its name is a hash of its content.
    file: Path
    tokens: int
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True)
class Picture:
    album: Album
    index: int

    def __str__(self) -> str:
        """Stored hashes rest on this."""
        return f"{self.album.file.stem}/{self.index}"


def pixel_values(pictures: Sequence[Picture], device: torch.device) -> torch.Tensor:
    """The albums of one job all come from one image processor."""
    try:
        albums = {picture.album.file for picture in pictures}
        files = {own: np.load(reach(own), mmap_mode="r") for own in albums}
    except FileNotFoundError as error:
        raise RaymergeError(f"{error.filename} is missing. Run the command again.") from None
    album = pictures[0].album
    pixels = torch.from_numpy(np.stack([files[p.album.file][p.index] for p in pictures])).to(device)
    mean, deviation = (
        torch.tensor(own, device=device)[:, None, None] for own in (album.mean, album.deviation)
    )
    return (pixels * album.scale - mean) / deviation

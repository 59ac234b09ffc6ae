"""An image as a row holds it: a place in a file of pixels, which workers map and never copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from raymerge.errors import RaymergeError
from raymerge.storage.remote.driver import localize


@dataclass(frozen=True)
class PixelCache:
    #: Bytes, by image, channel, row and column. Its name is a hash of its content.
    file: Path
    tokens: int
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True)
class Picture:
    cache: PixelCache
    index: int

    def __str__(self) -> str:
        """Name the picture as stored hashes do."""
        return f"{self.cache.file.stem}/{self.index}"


def pixel_values(pictures: Sequence[Picture], device: torch.device) -> torch.Tensor:
    """Load and normalise pictures, which in one job all come from one image processor."""
    try:
        caches = {picture.cache.file for picture in pictures}
        files = {cach: np.load(localize(cach), mmap_mode="r") for cach in caches}
    except FileNotFoundError as error:
        raise RaymergeError(f"{error.filename} is missing. Run the command again.") from None
    cache = pictures[0].cache
    pixels = torch.from_numpy(np.stack([files[p.cache.file][p.index] for p in pictures])).to(device)
    mean, deviation = (
        torch.tensor(values, device=device)[:, None, None]
        for values in (cache.mean, cache.deviation)
    )
    return (pixels * cache.scale - mean) / deviation

"""From an image task's rows to pixels, which are decoded and resized once, into one file."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raymerge.config.values import DataPart, DataSource, HubData
from raymerge.errors import RaymergeError
from raymerge.storage.files import replacing
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.formats.hub import is_saved_dataset
from raymerge.tasks.data.pixels import Picture, PixelCache
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.shards import files_in
from raymerge.tasks.data.unused import unused_files

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def read_image_rows(source: Path | HubData, image: str, label: str) -> Rows:
    """Read image rows. In a folder, an image's class is the first folder on the way to it."""
    if not isinstance(source, Path) or not source.is_dir() or is_saved_dataset(source):
        return read_rows(source, image)
    rows, skipped = [], []
    for path, name in files_in(source).items():
        if path.suffix.lower() in _SUFFIXES:
            folder, is_within, _ = name.partition("/")
            rows.append(Row(str(path), {image: str(path), label: folder if is_within else None}))
        else:
            skipped.append(name)
    if not rows and any(source.rglob("*.parquet")):
        return read_rows(source, image)
    if not rows:
        raise RaymergeError(f"{source} has no images. Put them in a folder for each class.")
    return Rows.of(rows, unused_files(source, skipped))


@dataclass(frozen=True)
class ImagePreprocessor:
    processor: Any
    #: The model's.
    config: Any
    #: Where the files of pixels are kept.
    folder: Path

    def preprocess(self, source: DataSource, rows: Sequence[Row], column: str) -> list[Picture]:
        processor = self.processor
        content = hashlib.sha256(processor.to_json_string().encode())
        for row in rows:
            content.update(hashlib.sha256(image_bytes(source, row, column)).digest())
        path = self.folder / f"{content.hexdigest()[:32]}.npy"
        try:
            shape = np.load(path, mmap_mode="r").shape
        except (OSError, ValueError, EOFError):
            shape = self._write(path, source, rows, column)
        height, width = shape[2:]
        # DINOv2 stretches its positions to any size.
        if "dino" not in self.config.model_type and {height, width} != {self.config.image_size}:
            raise RaymergeError(
                f"the image processor gives {height} × {width} pixels, but the model takes "
                f"{self.config.image_size}. Name a checkpoint with the right one as `tokenizer`."
            )
        normalises = getattr(processor, "do_normalize", False)
        cache = PixelCache(
            path,
            1 + (height // self.config.patch_size) * (width // self.config.patch_size),
            processor.rescale_factor if getattr(processor, "do_rescale", False) else 1.0,
            tuple(np.atleast_1d(processor.image_mean if normalises else 0.0).tolist()),
            tuple(np.atleast_1d(processor.image_std if normalises else 1.0).tolist()),
        )
        return [Picture(cache, index) for index in range(len(rows))]

    def _write(self, path: Path, source: DataSource, rows: Sequence[Row], column: str) -> Any:
        with replacing(path) as scratch:
            held: Any = None
            for index, row in enumerate(rows):
                pixels = self._pixels(image_bytes(source, row, column), row.place)
                if held is None:
                    held = np.lib.format.open_memmap(
                        scratch, "w+", np.uint8, (len(rows), *pixels.shape)
                    )
                if pixels.shape != held.shape[1:]:
                    raise RaymergeError(
                        f"{row.place}: the image processor leaves images in several sizes. "
                        "Use one that crops, or resizes both sides."
                    )
                held[index] = pixels
            held.flush()
        return held.shape

    def _pixels(self, encoded: bytes, place: str) -> Any:
        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
            if image.mode.startswith("I;16"):
                # Pillow's own conversion would clip it to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("L" if getattr(self.config, "num_channels", 3) == 1 else "RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            raise RaymergeError(
                f"{place}: this isn't a whole image. Replace or remove it."
            ) from None
        channels = np.atleast_3d(np.array(image)).transpose(2, 0, 1)
        return self.processor(
            channels, do_rescale=False, do_normalize=False, input_data_format="channels_first"
        )["pixel_values"][0]


def image_bytes(source: DataSource, row: Row, column: str) -> bytes:
    """Read an image from a cell's bytes, its path from the file's folder, or the hub's pair."""
    value = row.cell(column)
    value = value.as_py() if hasattr(value, "as_py") else value
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    name = value.strip() if isinstance(value, str) and value.strip() else row.require(column)
    file = source.whole if isinstance(source, DataPart) else source
    path = (file.parent if isinstance(file, Path) else Path()) / name
    try:
        return (path if path.exists() else Path(str(path).replace("\\", "/"))).read_bytes()
    except (OSError, ValueError):
        raise RaymergeError(
            f"{row.place}: there is no image {path!s:.200}. Paths are relative to the data file."
        ) from None

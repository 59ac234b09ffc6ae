"""The content-addressed store: each entry's key is a hash of all that it depends on."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError
from raymerge.files import replacing, write_text

STORE_FORMAT = 1


def digest(*parts: Any) -> str:
    # A row of the user's may hold dates and the like.
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def default_store_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RAYMERGE_STORE") or cache / "raymerge").expanduser().absolute()


@dataclass(frozen=True)
class Entry:
    """Tensors under one key, in a file for each layer."""

    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    def has(self, layer: str) -> bool:
        """Whether the layer's file is there and whole."""
        try:
            with safe_open(self._path(layer), "pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def read(self, layer: str, name: str) -> torch.Tensor:
        with self._open(layer) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def read_all(self, layer: str) -> dict[str, torch.Tensor]:
        with self._open(layer) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def write(self, layer: str, tensors: Mapping[str, torch.Tensor]) -> None:
        with replacing(self._path(layer)) as scratch:
            save_file({name: item.cpu().contiguous() for name, item in tensors.items()}, scratch)

    def size(self, layer: str) -> int:
        return self._path(layer).stat().st_size

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _open(self, layer: str) -> Any:
        try:
            return safe_open(self._path(layer), "pt")
        except FileNotFoundError:
            raise RaymergeError(
                f"{self._path(layer)} is missing. Run the command again; on a cluster, "
                "set `store` to a folder that every node sees."
            ) from None

    def _path(self, layer: str) -> Path:
        return self.folder / f"{layer}.safetensors"


class Store:
    def __init__(self, folder: Path | None) -> None:
        self.folder = (folder or default_store_folder()) / f"v{STORE_FORMAT}"

    def entry(self, kind: str, *dependencies: Any) -> Entry:
        return Entry(self.folder / kind / digest(kind, *dependencies))

    def recall(self, kind: str, key: str) -> Any:
        """A small JSON value, or None if it is absent or damaged."""
        try:
            return json.loads((self.folder / kind / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def remember(self, kind: str, key: str, value: Any) -> None:
        write_text(self.folder / kind / f"{key}.json", json.dumps(value, separators=(",", ":")))

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        """A hash of the checkpoint's content, wherever it lies."""
        return digest(*map(self._hash_file, checkpoint.content_files))

    def _hash_file(self, path: Path) -> str:
        status = path.stat()
        # The change time, unlike the modification time, can't be kept by a copy over the file.
        key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if known := self.recall("hashes", key):
            return str(known)
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()
        self.remember("hashes", key, content_hash)
        return content_hash

"""The content-addressed store: each entry's key is a hash of all that it depends on."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from raymerge.checkpoints.end_tokens import end_tokens
from raymerge.checkpoints.reading import Checkpoint, load_tokenizer
from raymerge.errors import RaymergeError
from raymerge.storage import places
from raymerge.storage.bucket import Place, as_place
from raymerge.storage.copies import local_store_folder

STORE_FORMAT = 1
LOCKS = "locks"


def digest(*parts: Any) -> str:
    # A row of the user's may hold dates and the like.
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    """Tensors under one key, in a file for each layer."""

    folder: Place

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.key}"

    def has(self, layer: str) -> bool:
        """Whether the layer's file is there and whole."""
        path = self._path(layer)
        if not places.is_here(path):
            return places.size_of(path) is not None
        try:
            with safe_open(places.readable(path), "pt"):
                return True
        except SafetensorError:
            # Other nodes only ask whether it is there.
            places.remove(path)
            return False
        except OSError:
            return False

    def read(self, layer: str, name: str) -> torch.Tensor:
        with self._open(layer) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def read_all(self, layer: str) -> dict[str, torch.Tensor]:
        with self._open(layer) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def write(self, layer: str, tensors: Mapping[str, torch.Tensor]) -> None:
        with places.writing(self._path(layer)) as scratch:
            save_file({name: item.cpu().contiguous() for name, item in tensors.items()}, scratch)

    def size(self, layer: str) -> int:
        if (size := places.size_of(self._path(layer))) is None:
            raise self._missing(layer)
        return size

    def remove(self) -> None:
        places.remove(self.folder)

    def _open(self, layer: str) -> Any:
        try:
            return safe_open(places.readable(self._path(layer)), "pt")
        except FileNotFoundError:
            raise self._missing(layer) from None
        except SafetensorError:
            # In a bucket, `has` asks only whether a file is there.
            if not isinstance(self.folder, Path):
                places.remove(self._path(layer))
            raise RaymergeError(
                f"{self._path(layer)} was cut short. Run the command again, to make it anew."
            ) from None

    def _missing(self, layer: str) -> RaymergeError:
        return RaymergeError(f"{self._path(layer)} is missing. Run the command again.")

    def _path(self, layer: str) -> Place:
        return self.folder / f"{layer}.safetensors"


def store_root(named: Place | None, otherwise: Place | None = None) -> Place:
    if named := named or (as_place(own) if (own := os.environ.get("RAYMERGE_STORE")) else None):
        return named.absolute() if isinstance(named, Path) else named
    return otherwise or local_store_folder()


class Store:
    def __init__(self, root: Place | None) -> None:
        self.place = store_root(root) / f"v{STORE_FORMAT}"
        #: On this machine, for what is cheap to make again. It is `place`, unless that is a bucket.
        self.folder = (
            self.place
            if isinstance(self.place, Path)
            else local_store_folder() / f"v{STORE_FORMAT}"
        )

    def entry(self, kind: str, *dependencies: Any) -> Entry:
        return Entry(self.place / kind / digest(kind, *dependencies))

    def recall(self, kind: str, key: str) -> Any:
        """A small JSON value, or None if it is absent or damaged."""
        return _recall(self.place / kind / f"{key}.json")

    def remember(self, kind: str, key: str, value: Any) -> None:
        _remember(self.place / kind / f"{key}.json", value)

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        """A hash of the checkpoint's content, wherever it lies."""
        return digest(*map(self._hash_file, checkpoint.content_files))

    def tokenizer_fingerprint(self, checkpoint: Checkpoint) -> str:
        return digest([(path.name, self._hash_file(path)) for path in checkpoint.tokenizer_files])

    def decoding_fingerprint(self, base: Checkpoint, tokenizer: Checkpoint) -> str:
        """Hash what turns a generator's tokens into a reply: its tokenizer and its end tokens."""
        ends = end_tokens(base, tokenizer, load_tokenizer(tokenizer))
        return digest(self.tokenizer_fingerprint(tokenizer), ends)

    def _hash_file(self, path: Path) -> str:
        status = path.stat()
        # The change time, unlike the modification time, can't be kept by a copy over the file.
        key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        note = self.folder / "hashes" / f"{key}.json"
        if known := _recall(note):
            return str(known)
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()
        _remember(note, content_hash)
        return content_hash


def _recall(place: Place) -> Any:
    try:
        return json.loads(places.read_bytes(place) or b"")
    except (OSError, ValueError):
        return None


def _remember(place: Place, value: Any) -> None:
    places.write_bytes(place, json.dumps(value, separators=(",", ":")).encode())

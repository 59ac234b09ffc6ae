"""The content-addressed store: each entry's key is a hash of all that it depends on."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from raymerge.errors import RaymergeError
from raymerge.storage import paths
from raymerge.storage.counts import count
from raymerge.storage.lazy import LazySequence
from raymerge.storage.remote.bucket import StoragePath, as_storage_path
from raymerge.storage.remote.copies import local_store_folder

STORE_FORMAT = 1
LOCKS = "locks"
_FILES_AT_ONCE = 8


class HasFiles(Protocol):
    @property
    def edits(self) -> Any: ...

    @property
    def content_files(self) -> list[Path]: ...

    @property
    def tokenizer_files(self) -> list[Path]: ...


def digest(*parts: Any) -> str:
    # A row of the user's may hold dates and the like.
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Artifact:
    """A store entry: tensors under one key, in a file for each layer."""

    folder: StoragePath

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.key}"

    def has(self, layer: str) -> bool:
        """Whether the layer's file is there and whole."""
        path = self._path(layer)
        if not paths.is_here(path):
            return paths.size_of(path) is not None
        try:
            with safe_open(paths.readable(path), "pt"):
                return True
        except SafetensorError:
            # Other nodes only ask whether it is there.
            paths.remove(path)
            return False
        except OSError:
            return False

    def read(self, layer: str, name: str) -> torch.Tensor:
        with self._open(layer) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        count("read", tensor.nbytes)
        return tensor

    def names(self, layer: str) -> set[str]:
        with self._open(layer) as file:
            return set(file.keys())

    def read_all(self, layer: str) -> dict[str, torch.Tensor]:
        with self._open(layer) as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        count("read", sum(tensor.nbytes for tensor in tensors.values()))
        return tensors

    def write(self, layer: str, tensors: Mapping[str, torch.Tensor]) -> None:
        with paths.writing(self._path(layer)) as scratch:
            save_file({name: item.cpu().contiguous() for name, item in tensors.items()}, scratch)
        count("written", sum(tensor.nbytes for tensor in tensors.values()))

    def size(self, layer: str) -> int:
        if (size := paths.size_of(self._path(layer))) is None:
            raise self._missing(layer)
        return size

    def remove(self, layer: str | None = None) -> None:
        paths.remove(self._path(layer) if layer else self.folder)

    def drop_copy(self, layer: str) -> None:
        """Free this node's copy of a file that is kept elsewhere, and isn't needed here again."""
        paths.drop_copy(self._path(layer))

    def _open(self, layer: str) -> Any:
        try:
            return safe_open(paths.readable(self._path(layer)), "pt")
        except FileNotFoundError:
            raise self._missing(layer) from None
        except SafetensorError:
            # In a bucket, `has` asks only whether a file is there.
            if not isinstance(self.folder, Path):
                paths.remove(self._path(layer))
            raise RaymergeError(
                f"{self._path(layer)} was cut short. Run the command again, to make it anew."
            ) from None

    def _missing(self, layer: str) -> RaymergeError:
        return RaymergeError(f"{self._path(layer)} is missing. Run the command again.")

    def _path(self, layer: str) -> StoragePath:
        return self.folder / f"{layer}.safetensors"


def read_each(
    artifacts: Sequence[Artifact], layer: str, name: str, device: torch.device
) -> Sequence[torch.Tensor]:
    """Return one tensor from each artifact, which is read whenever it is asked for."""
    return LazySequence(lambda artifact: artifact.read(layer, name).to(device), artifacts)


def store_root(named: StoragePath | None, otherwise: StoragePath | None = None) -> StoragePath:
    if named := named or (
        as_storage_path(variable) if (variable := os.environ.get("RAYMERGE_STORE")) else None
    ):
        return named.absolute() if isinstance(named, Path) else named
    return otherwise or local_store_folder()


class Store:
    def __init__(self, root: StoragePath | None) -> None:
        self.place = store_root(root) / f"v{STORE_FORMAT}"
        #: On this machine, for what is cheap to make again. It is `place`, unless that is a bucket.
        self.folder = (
            self.place
            if isinstance(self.place, Path)
            else local_store_folder() / f"v{STORE_FORMAT}"
        )

    def artifact(self, kind: str, *dependencies: Any) -> Artifact:
        return Artifact(self.place / kind / digest(kind, *dependencies))

    def recall(self, kind: str, key: str) -> Any:
        """Return a small JSON value, or None if it is absent or damaged."""
        return _recall(self.place / kind / f"{key}.json")

    def remember(self, kind: str, key: str, value: Any) -> None:
        _remember(self.place / kind / f"{key}.json", value)

    def fingerprint(self, checkpoint: HasFiles) -> str:
        """Hash a checkpoint's content, wherever it lies."""
        edits = checkpoint.edits.key(self.fingerprint)
        return digest(*map(self._hash_file, checkpoint.content_files), *edits)

    def tokenizer_fingerprint(self, checkpoint: HasFiles) -> str:
        files = [(path.name, self._hash_file(path)) for path in checkpoint.tokenizer_files]
        return digest(files, *checkpoint.edits.added_tokens)

    def hash_ahead(self, checkpoints: Iterable[HasFiles]) -> None:
        """Hash these checkpoints' files on several threads, for their fingerprints."""
        files = {path for checkpoint in checkpoints for path in checkpoint.content_files}
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            list(threads.map(self._hash_file, files))

    def _hash_file(self, path: Path) -> str:
        status = path.stat()
        # The change time, unlike the modification time, can't be kept by a copy over the file.
        key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        note = self.folder / "hashes" / f"{key}.json"
        if known := _recall(note):
            return str(known)
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()
        count("read", status.st_size)
        _remember(note, content_hash)
        return content_hash


def _recall(place: StoragePath) -> Any:
    try:
        return json.loads(paths.read_bytes(place) or b"")
    except (OSError, ValueError):
        return None


def _remember(place: StoragePath, value: Any) -> None:
    paths.write_bytes(place, json.dumps(value, separators=(",", ":")).encode())

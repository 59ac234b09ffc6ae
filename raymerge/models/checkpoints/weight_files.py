"""The tensors in safetensors and PyTorch files. A pickle is read for its weights, and never run."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from raymerge.errors import RaymergeError
from raymerge.storage.counts import count
from raymerge.storage.remote.driver import localize

Shape = tuple[int, ...]

_LFS_POINTER = b"version https://git-lfs"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.half, "BF16": torch.bfloat16}
_NESTING_KEYS = ("state_dict", "model_state_dict", "model")


class LazyTensor(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> torch.dtype | None: ...

    def read(self, index: Any = ...) -> torch.Tensor:
        """Return the tensor or, given an index, that matrix of a 3-D tensor."""
        ...


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: Shape
    #: None unless it is one of the float types that can be merged.
    dtype: torch.dtype | None
    #: Where it starts, if it is one part of a fused tensor.
    first_row: int | None = None
    transposed: bool = False

    def raw(self, index: Any = ...) -> torch.Tensor:
        """Return the tensor in its stored type. Only the part at `index` is read from disk."""
        if self.file.suffix == ".safetensors":
            with safe_open(localize(self.file), "pt") as file:
                tensor: torch.Tensor = file.get_tensor(self.key)
        else:
            tensor = _open_pickle(localize(self.file))[self.key].detach()
        if self.first_row is not None:
            tensor = tensor[self.first_row : self.first_row + self.shape[0]]
        count("read", (tensor := tensor[index]).nbytes)
        return tensor

    def read(self, index: Any = ...) -> torch.Tensor:
        tensor = self.raw(index)
        if tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool:
            raise RaymergeError(
                f"{self.file}: {self.key} is quantised ({tensor.dtype}). "
                "Use the full-precision checkpoint."
            )
        if not is_finite(tensor):
            raise RaymergeError(
                f"{self.file}: {self.key} has NaN or infinite values. "
                "Use a checkpoint from before its training diverged."
            )
        return tensor.T.contiguous() if self.transposed else tensor


def is_finite(tensor: torch.Tensor) -> bool:
    """Whether it has no NaN or infinity. A scalar may be infinite, as Gemma 4's open bounds are."""
    if not tensor.dim():
        return not tensor.isnan()
    # A float32 sum would be cheaper, but large finite weights could overflow it.
    return not tensor.is_floating_point() or all(map(torch.isfinite, torch.aminmax(tensor)))


def find_weight_files(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return the first of these files that is there, or the shards of its index."""
    for name in names:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
            except (ValueError, KeyError):
                raise RaymergeError(f"{index} is damaged. Copy it again.") from None
            return [folder / shard for shard in sorted(shards)]
    return []


def list_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    return {
        key: StoredTensor(file, key, shape, dtype if dtype in _FLOATS.values() else None)
        for file in files
        for key, (shape, dtype) in _read_header(localize(file)).items()
    }


def _open_pickle(file: Path) -> dict[str, torch.Tensor]:
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    held = torch.load(file, "cpu", weights_only=True, mmap=is_zip)
    if not isinstance(held, dict):
        raise RaymergeError(f"{file} isn't a state dict. Save the model's state_dict().")
    # A training checkpoint keeps the weights beside the optimiser's state.
    held = next((held[key] for key in _NESTING_KEYS if isinstance(held.get(key), dict)), held)
    return {key: value for key, value in held.items() if isinstance(value, torch.Tensor)}


def _read_header(file: Path) -> dict[str, tuple[Shape, torch.dtype | None]]:
    try:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise RaymergeError(f"{file} is a Git LFS pointer. Run `git lfs pull` there.")
        if file.suffix != ".safetensors":
            return {key: (tuple(x.shape), x.dtype) for key, x in _open_pickle(file).items()}
        with safe_open(file, "pt") as opened:
            parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            return {k: (tuple(x.get_shape()), _FLOATS.get(x.get_dtype())) for k, x in parts.items()}
    except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        if "Unsupported global" in str(error):
            raise RaymergeError(
                f"{file} holds Python objects, and loading those would run code. "
                "Save only the model's state_dict()."
            ) from None
        raise RaymergeError(f"{file} is missing or cut short. Download or copy it again.") from None

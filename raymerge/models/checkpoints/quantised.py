"""Weights in FP8, MXFP4 or compressed-tensors, read as floats by their libraries' own code."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.weight_files import LazyTensor, Shape, StoredTensor, is_finite
from raymerge.storage.remote.driver import localize
from raymerge.storage.text import read_text

Stored = Mapping[str, StoredTensor]
# What quantisers store beside a matrix, or in its place.
_QUANTISED = re.compile(r"(qweight|weight_packed|weight_scale(_inv)?|absmax|\.SCB|_proj_blocks)$")
# These serve activations or the cache, which a model in floats doesn't round.
_OTHER_SCALES = re.compile(
    r"[._](input|output|activation|k|v|q|kv|prob)_(global_)?(scale(_ub)?|zero_point)$"
)
# The root mean square of the rounding, as a share of that of normally distributed weights.
_FOUR_BITS, _FLOAT8, _INT8 = 0.11, 0.027, 0.007


@dataclass(frozen=True)
class Dequantised(ABC):
    shape: Shape
    dtype: torch.dtype
    #: What is stored for it, with the rounded values first.
    parts: tuple[StoredTensor, ...]
    #: About how far the rounding has moved the weights, as a share of their size.
    rounding: float

    def read(self, index: Any = ...) -> torch.Tensor:
        if not is_finite(tensor := self._floats(index).to(self.dtype)):
            values = self.parts[0]
            raise RaymergeError(f"{values.file}: {values.key} has NaN or infinite values.")
        return tensor

    @abstractmethod
    def _floats(self, index: Any) -> torch.Tensor: ...


@dataclass(frozen=True)
class _Fp8(Dequantised):
    block: tuple[int, ...]

    def _floats(self, index: Any) -> torch.Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        values, scales = self.parts
        rounded, scale = values.raw(index), scales.raw(index if scales.shape else ...)
        if scale.dim() < rounded.dim():
            scale = scale.reshape(*scale.shape, *[1] * (rounded.dim() - scale.dim()))
        rows, columns = rounded.shape[-2:]
        if self.block and rounded.is_floating_point() and scale.numel() > 1:
            # The last block may be cut short, as in DeepSeek-V3, and the library takes whole ones.
            lacking = (0, -columns % self.block[1], 0, -rows % self.block[0])
            rounded = torch.nn.functional.pad(rounded.float(), lacking)
        whole: torch.Tensor = Fp8Dequantize(None)._dequantize_one(rounded, scale, torch.float32)
        return whole[..., : self.shape[-2], : self.shape[-1]].contiguous()


class _Mxfp4(Dequantised):
    def _floats(self, index: Any) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        some = index if index is ... else slice(index, index + 1)
        blocks, scales = (part.raw(some) for part in self.parts)
        stack: torch.Tensor = convert_moe_packed_tensors(blocks, scales, dtype=self.dtype)
        return stack if index is ... else stack[0]


@dataclass(frozen=True)
class _Compressed(Dequantised):
    folder: Path

    def _floats(self, index: Any) -> torch.Tensor:
        given = {part.key: part.raw() for part in self.parts}
        key = f"{self.parts[0].key.rpartition('.')[0]}.weight"
        left = _dequantiser(localize(self.folder), self.dtype).process(given)
        if left.keys() != {key}:
            raise RaymergeError(
                f"{self.folder}: its quantization_config doesn't say how {key} is stored. "
                "Use the full-precision checkpoint."
            )
        tensor: torch.Tensor = left[key][index]
        return tensor


def as_floats(stored: Stored, folder: Path, name: str) -> dict[str, LazyTensor]:
    """Return a checkpoint's tensors with the quantised ones as floats, or refuse their format."""
    found: dict[str, LazyTensor] = dict(stored)
    if not any(_is_quantised(*item) for item in stored.items()):
        return found
    config = json.loads(read_text(localize(folder) / "config.json"))
    parts = config, config.get("text_config") or {}
    settings: Any = next(filter(None, (x.get("quantization_config") for x in parts)), {})
    stated = (x.get(key) for x in parts for key in ("dtype", "torch_dtype"))
    dtype = getattr(torch, next((x for x in stated if x and "8" not in x), "bfloat16"))
    # transformers rounds a dequantised FP8 model again as it saves, and leaves that unstated.
    is_fp8 = any(key.endswith(".weight_scale_inv") for key in stored)
    method = settings.get("quant_method", "fp8" if is_fp8 else "")
    if method == "compressed-tensors" and not find_spec("compressed_tensors"):
        raise RaymergeError(f"{name} is quantised. To read it: pip install compressed-tensors.")
    read = {
        "fp8": _fp8(stored, dtype, tuple(settings.get("weight_block_size") or ())),
        "fbgemm_fp8": _fp8(stored, dtype, ()),
        "mxfp4": _mxfp4(stored, dtype),
        "compressed-tensors": _compressed(stored, dtype, folder),
    }
    for key, tensor in read.get(method, ()):
        for part in tensor.parts:
            del found[part.key]
        found[key] = tensor
    for key in filter(_OTHER_SCALES.search, list(found)):
        del found[key]
    for key, left in found.items():
        if isinstance(left, StoredTensor) and _is_quantised(key, left):
            raise RaymergeError(
                f"{name}: {key} is quantised{f' by {method}' if method else ''}. FP8, MXFP4 and "
                "compressed-tensors are read, where config.json names them. Use one of those, or "
                "the full-precision checkpoint."
            )
    return found


def _is_quantised(key: str, stored: StoredTensor) -> bool:
    return bool(_QUANTISED.search(key) or (key.endswith(".weight") and not stored.dtype))


def _fp8(stored: Stored, dtype: torch.dtype, block: Shape) -> Iterator[tuple[str, Dequantised]]:
    for key, values in stored.items():
        names = f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('weight')}scale"
        if not values.dtype and (scale := next(filter(None, map(stored.get, names)), None)):
            # DeepSeek-V4 packs two four-bit values into each of its routed experts' bytes.
            is_packed = values.raw((0,) * len(values.shape)).dtype == torch.int8
            shape = (*values.shape[:-1], values.shape[-1] * (1 + is_packed))
            rounding = _FOUR_BITS if is_packed else _FLOAT8
            yield key, _Fp8(shape, dtype, (values, scale), rounding, block)


def _mxfp4(stored: Stored, dtype: torch.dtype) -> Iterator[tuple[str, Dequantised]]:
    for key in (key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")):
        if scales := stored.get(f"{key}_scales"):
            count, outputs, groups, size = (blocks := stored[f"{key}_blocks"]).shape
            yield (
                key,
                _Mxfp4((count, 2 * groups * size, outputs), dtype, (blocks, scales), _FOUR_BITS),
            )


def _compressed(
    stored: Stored, dtype: torch.dtype, folder: Path
) -> Iterator[tuple[str, Dequantised]]:
    others = ("_scale", "_zero_point", "_shape", "_g_idx", "_global_scale")
    for key in (key.removesuffix("_scale") for key in stored if key.endswith(".weight_scale")):
        if not (values := stored.get(f"{key}_packed") or stored.get(key)):
            continue
        shape, kind = values.shape, values.raw((0,) * len(values.shape)).dtype
        if values.key != key:
            listed = stored.get(f"{key}_shape")
            shape = tuple(listed.raw().tolist()) if listed else (shape[0], 2 * shape[1])
        bits = 8 * kind.itemsize * values.shape[-1] / shape[-1]
        rounding = _FLOAT8 if kind.is_floating_point else _INT8 if bits > 6 else _FOUR_BITS
        parts = values, *filter(None, (stored.get(key + ending) for ending in others))
        yield key, _Compressed(shape, dtype, parts, rounding, folder)


@cache
def _dequantiser(folder: Path, dtype: torch.dtype) -> Any:
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    return CompressedTensorsDequantizer(folder, dtype=dtype)

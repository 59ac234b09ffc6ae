"""Finding a checkpoint, and reading it one tensor at a time."""

import json
import pickle
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig

from raymerge.errors import RaymergeError
from raymerge.job_values import beside_job

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HUB_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    hub_name: str | None = None

    def __str__(self) -> str:
        return self.hub_name or str(self.folder)

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.hub_name else None

    @cached_property
    def config(self) -> PretrainedConfig:
        if (self.folder / "adapter_config.json").exists():
            raise RaymergeError(
                f"{self} is an adapter. Fold it into its base with PEFT's merge_and_unload(), "
                "and name the saved result."
            )
        if not (self.folder / "config.json").is_file():
            raise RaymergeError(f"{self} has no config.json. Name a save_pretrained() folder.")
        try:
            config: PretrainedConfig = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise RaymergeError(
                f"{self.folder / 'config.json'} can't be read: {reason} "
                "Use a model that transformers supports without remote code."
            ) from None
        if getattr(config, "quantization_config", None):
            raise RaymergeError(f"{self} is quantised. Use its full-precision checkpoint.")
        return config

    @property
    def generates(self) -> bool:
        architectures = self.config.architectures or []
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)

    @property
    def positions(self) -> int:
        """The most tokens that the model takes at once."""
        return getattr(self.config, "max_position_embeddings", 1 << 20)

    @cached_property
    def weight_files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            if (self.folder / name).is_file():
                return [self.folder / name]
            if (index := self.folder / f"{name}.index.json").is_file():
                try:
                    shards = set(json.loads(index.read_bytes())["weight_map"].values())
                except (ValueError, KeyError):
                    raise RaymergeError(f"{index} is damaged. Copy it again.") from None
                return [self.folder / shard for shard in sorted(shards)]
        raise RaymergeError(f"{self} has no model.safetensors. Save it with save_pretrained().")

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor, under the name that transformers gives it today."""
        return {
            _modern_name(key): StoredTensor(file, key, shape)
            for file in self.weight_files
            for key, shape in _read_shapes(file).items()
        }

    def read(self, name: str) -> torch.Tensor:
        stored = self.tensors[name]
        if stored.file.suffix == ".bin":
            tensor = _open_pickle(stored.file)[stored.key]
        else:
            with safe_open(stored.file, "pt") as file:
                tensor = file.get_tensor(stored.key)
        # A float32 sum would be cheaper, but large finite weights could overflow it.
        if tensor.is_floating_point() and not all(map(torch.isfinite, torch.aminmax(tensor))):
            raise RaymergeError(
                f"{stored.file}: {stored.key} has NaN or infinite values. "
                "Use a checkpoint from before its training diverged."
            )
        return tensor

    def has_tokenizer(self) -> bool:
        names = ("tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json")
        return any((self.folder / name).is_file() for name in names)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise RaymergeError(
            f"the tokenizer in {checkpoint} can't be read ({error!s:.200}). Save it again."
        ) from None


def find_checkpoint(
    name: str, revision: str | None, job_folder: Path, with_weights: bool = True
) -> Checkpoint:
    """The folder of that name beside the job, or else the model of that name on the hub."""
    folder = beside_job(name, job_folder)
    if folder.is_dir():
        return Checkpoint(folder)
    if folder.exists():
        raise RaymergeError(f"{folder} is a file. Name the checkpoint's folder.")
    # A missing folder under one that exists is a typing mistake, which the hub need not see.
    looks_local = "/" in name and folder.parent.is_dir() and not revision
    if looks_local or not _HUB_NAME.fullmatch(name):
        raise RaymergeError(
            f"there is no folder {folder}. Paths are relative to the job file; "
            "for a hub model of this name, give a `revision`."
        )
    try:
        for wanted in _HUB_WEIGHTS if with_weights else ["config.json"]:
            files = [*_SMALL_FILES, wanted] if with_weights else [wanted, "adapter_config.json"]
            snapshot = Path(snapshot_download(name, revision=revision, allow_patterns=files))
            if any(snapshot.glob(wanted)):
                break
    except Exception as error:  # The hub client's errors share no base class with its HTTP layer's.
        raise RaymergeError(
            f"there is no folder {folder}, and the hub didn't give '{name}' "
            f"({type(error).__name__}). Correct the name, or log in with `hf auth login`."
        ) from None
    return Checkpoint(snapshot, name)


def _modern_name(key: str) -> str:
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )


def _open_pickle(file: Path) -> dict[str, torch.Tensor]:
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    tensors: dict[str, torch.Tensor] = torch.load(file, "cpu", weights_only=True, mmap=is_zip)
    return tensors


def _read_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    try:
        if file.suffix == ".bin":
            return {key: tuple(tensor.shape) for key, tensor in _open_pickle(file).items()}
        with safe_open(file, "pt") as opened:
            keys = opened.keys()
            return {key: tuple(opened.get_slice(key).get_shape()) for key in keys}
    except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise RaymergeError(
            f"{file} is missing, cut short, or a Git LFS pointer. Download or copy it again."
        ) from None

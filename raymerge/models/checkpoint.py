"""A checkpoint, read one tensor at a time."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig

from raymerge.errors import RaymergeError
from raymerge.models.names import Names, modern_name
from raymerge.models.weight_files import Shape, StoredTensor, find_weight_files, list_tensors
from raymerge.storage.driver import localize

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json")
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt",
    "chat_template.jinja",
)  # fmt: skip
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Checkpoint:
    #: On the driver.
    folder: Path
    hub_name: str | None = None
    #: Whether the Python files that come with it may run.
    trusted: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return self.hub_name or str(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        # Another process can't unpickle a config whose class it hasn't loaded from the folder.
        return {
            key: value for key, value in vars(self).items() if key != "config" or not self.trusted
        }

    @property
    def files(self) -> Path:
        """The checkpoint's folder on this node."""
        return localize(self.folder)

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.hub_name else None

    @cached_property
    def config(self) -> PretrainedConfig:
        path = self.files / "config.json"
        if not path.is_file():
            raise RaymergeError(f"{self} has no config.json. Name a save_pretrained() folder.")
        try:
            config: PretrainedConfig = AutoConfig.from_pretrained(
                self.files, trust_remote_code=self.trusted
            )
        except Exception as error:  # A config's own checks raise many kinds.
            if "trust_remote_code" in str(error):
                raise RaymergeError(
                    f"{self} needs the Python code that comes with it. Read that code, and then "
                    "set `trust_remote_code: true`."
                ) from None
            reason = str(error).partition("\n")[0]
            raise RaymergeError(
                f"{path} can't be read: {reason} Use a model that transformers supports."
            ) from None
        if getattr(config, "quantization_config", None):
            raise RaymergeError(f"{self} is quantised. Use its full-precision checkpoint.")
        return config

    @property
    def generates(self) -> bool:
        return any(name.endswith(_GENERATORS) for name in self.config.architectures or [])

    @property
    def positions(self) -> int:
        """The most tokens that the model takes at once."""
        return getattr(self.config, "max_position_embeddings", 1 << 20)

    @cached_property
    def weight_files(self) -> list[Path]:
        if files := find_weight_files(self.files, ("model.safetensors", "pytorch_model.bin")):
            return files
        raise RaymergeError(f"{self} has no model.safetensors. Save it with save_pretrained().")

    @property
    def content_files(self) -> list[Path]:
        """The files that decide what the checkpoint computes."""
        code = sorted(self.folder.glob("*.py")) if self.trusted else []
        return [self.folder / "config.json", *self.weight_files, *code]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {modern_name(key): stored for key, stored in list_tensors(self.weight_files).items()}

    def is_whole(self) -> bool:
        """Whether its config and all its weight files are there, and none is cut short."""
        try:
            return bool(self.config and self.tensors)
        except RaymergeError:
            return False

    def read(self, key: str) -> torch.Tensor:
        return self.tensors[key].read()

    def shape_of(self, name: str, names: Names) -> Shape | None:
        """Return the shape of the live model's tensor `name`, or None if it isn't stored here."""
        key = self._key(name, names)
        return self.tensors[key].shape if key else None

    def dtype_of(self, name: str, names: Names) -> torch.dtype | None:
        key = self._key(name, names)
        return self.tensors[key].dtype if key else None

    def tensor(self, name: str, names: Names) -> torch.Tensor:
        return self.read(self._key(name, names) or name)

    def may_untie(self, head: str, names: Names) -> bool:
        """Whether `head` is stored apart from the embeddings, and so may differ from them."""
        return names.find(self.tensors, head) is not None

    def _key(self, name: str, names: Names) -> str | None:
        if key := names.find(self.tensors, name):
            return key
        # A tied pair is saved once, under either name.
        pairs = names.tied_to.items() if getattr(self.config, "tie_word_embeddings", 0) else ()
        twins = (twin for pair in pairs if name in pair for twin in pair)
        return next(filter(None, (names.find(self.tensors, twin) for twin in twins)), None)

    def has_tokenizer(self) -> bool:
        return any((self.files / name).is_file() for name in _VOCABULARIES)

    @property
    def tokenizer_files(self) -> list[Path]:
        names = (*_VOCABULARIES, *_TOKENIZER_SETTINGS)
        return [self.folder / name for name in names if (self.folder / name).is_file()]


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        return AutoTokenizer.from_pretrained(checkpoint.files, trust_remote_code=checkpoint.trusted)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise RaymergeError(
            f"the tokenizer in {checkpoint} can't be read ({error!s:.200}). Save it again."
        ) from None

"""A checkpoint, read one tensor at a time."""

import json
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.edits import Edits
from raymerge.models.checkpoints.names import Names, modern_name
from raymerge.models.checkpoints.quantised import as_floats
from raymerge.models.checkpoints.sources import Source
from raymerge.models.checkpoints.weight_files import (
    LazyTensor,
    Shape,
    find_weight_files,
    list_tensors,
)
from raymerge.storage.remote.driver import localize

ADAPTER_CONFIG = "adapter_config.json"
TEMPLATE_FILES = "chat_template.jinja", "tokenizer_config.json"
_VOCABULARIES = (
    "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json", "tekken.json",
)  # fmt: skip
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
    edits: Edits = field(default_factory=Edits, compare=False, repr=False)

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

    @cached_property
    def config(self) -> PretrainedConfig:
        path = self.files / "config.json"
        if not path.is_file():
            saved = sorted(self.files.glob("checkpoint-*"), key=lambda x: (len(x.name), x.name))
            saved = saved or nested_adapters(self.files)
            hint = f", such as {saved[-1]}" if saved else ""
            raise RaymergeError(
                f"{self} has no config.json. Name a save_pretrained() folder{hint}."
            )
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
        # The tensors say whether it is quantised: a folded QLoRA's config still says so.
        for part in (config, text_config(config)):
            vars(part).pop("quantization_config", None)
        text_config(config).update(dict(self.edits.settings))
        return config

    @property
    def generates(self) -> bool:
        known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        return any(x.endswith(_GENERATORS) or x in known for x in self.config.architectures or [])

    @property
    def positions(self) -> int:
        """The most tokens that the model takes at once."""
        return getattr(text_config(self.config), "max_position_embeddings", 1 << 20)

    @cached_property
    def weight_files(self) -> list[Path]:
        if files := find_weight_files(self.files, ("model.safetensors", "pytorch_model.bin")):
            return files
        inside = nested_adapters(self.files)
        fix = f"Name its adapter, {inside[-1]}" if inside else "Save it with save_pretrained()"
        raise RaymergeError(f"{self} has no model.safetensors. {fix}.")

    @property
    def content_files(self) -> list[Path]:
        """The files that decide what the checkpoint computes."""
        code = sorted(self.folder.glob("*.py")) if self.trusted else []
        return [self.folder / "config.json", *self.weight_files, *code]

    @cached_property
    def tensors(self) -> Mapping[str, LazyTensor]:
        held = as_floats(list_tensors(self.weight_files), self.folder, str(self))
        return {modern_name(key): stored for key, stored in held.items()}

    @cached_property
    def _resolved(self) -> dict[Hashable, dict[str, Source]]:
        return {}

    def live_tensors(self, names: Names) -> dict[str, Source]:
        """Return the stored tensors by the loaded model's names, keeping any wrapper's prefix."""
        return self._resolve("tensors", names, lambda: self.tensors)

    def _resolve(
        self, kind: str, names: Names, listed: Callable[[], Mapping[str, LazyTensor]]
    ) -> dict[str, Source]:
        if (key := (kind, names.conversions.architecture)) not in self._resolved:
            self._resolved[key] = names.conversions.resolve(listed())
        return self._resolved[key]

    def as_head_of(self, model: object) -> "Checkpoint":
        """Return the head with which to score `model` on a task whose head is this checkpoint."""
        return self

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
        return source.shape if (source := self.source_of(name, names)) else None

    def dtype_of(self, name: str, names: Names) -> torch.dtype | None:
        return source.dtype if (source := self.source_of(name, names)) else None

    def tensor(self, name: str, names: Names) -> torch.Tensor:
        return (self.source_of(name, names) or self.live_tensors(names)[name]).read()

    def may_untie(self, head: str, names: Names) -> bool:
        """Whether the output head is stored apart from the embeddings, and so may differ."""
        return names.find(self.live_tensors(names), head) is not None

    def source_of(self, name: str, names: Names) -> Source | None:
        sources = self.live_tensors(names)
        # A tied pair is saved once, under either name.
        pairs = names.tied_to.items() if getattr(self.config, "tie_word_embeddings", 0) else ()
        twins = (twin for pair in pairs if name in pair for twin in pair)
        return next(filter(None, (names.source_in(sources, x) for x in chain([name], twins))), None)

    def has_tokenizer(self) -> bool:
        return any((self.files / name).is_file() for name in _VOCABULARIES)

    def has_chat_template(self) -> bool:
        """Whether a template is saved here, which is known without the tokenizer's vocabulary."""
        template, settings = (self.files / name for name in TEMPLATE_FILES)
        # Settings that can't be read are reported when the tokenizer is loaded.
        with suppress(OSError, ValueError, AttributeError):
            return template.is_file() or bool(
                json.loads(settings.read_bytes()).get("chat_template")
            )
        return False

    @property
    def tokenizer_files(self) -> list[Path]:
        names = (*_VOCABULARIES, *_TOKENIZER_SETTINGS)
        return [self.folder / name for name in names if (self.folder / name).is_file()]


def nested_adapters(folder: Path) -> list[Path]:
    """List the adapters' folders inside this one, with a trainer's latest checkpoint last."""
    found = (path for depth in (1, 2, 3) for path in folder.glob("*/" * depth + ADAPTER_CONFIG))
    return sorted((path.parent for path in found), key=lambda x: (len(str(x)), x))


def text_config(config: Any) -> Any:
    """Return the language model's part of a config, which for most models is all of it."""
    return config if config.model_type == "clip" else getattr(config, "text_config", None) or config


def padding_id(config: Any) -> int:
    """Return a token to pad with, by which a decoder finds each row's last token."""
    ends = getattr(config, "eos_token_id", None)
    usable = (config.pad_token_id, *(ends if isinstance(ends, list) else [ends]), 0)
    return next(x for x in usable if x is not None and x < text_config(config).vocab_size)


def setting_of(config: Any, name: str) -> Any:
    """Return a config's top-level value or None, even if its layers override that setting."""
    # A part that was made from a flat config, such as Qwen2.5-VL's, has its class's type.
    own = {"model_type": config.model_type} | vars(config)
    return own.get(config.attribute_map.get(name, name))


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    # Beside tekken.json, mistral-common would give a class with no chat template or added tokens.
    options = {"mistral_format": False} if (checkpoint.files / "tekken.json").is_file() else {}
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            checkpoint.files, trust_remote_code=checkpoint.trusted, **options
        )
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise RaymergeError(
            f"the tokenizer in {checkpoint} can't be read ({error!s:.200}). Save it again."
        ) from None
    if added := checkpoint.edits.added_tokens:
        tokenizer.add_tokens([AddedToken(**token) for token in added])
    return tokenizer

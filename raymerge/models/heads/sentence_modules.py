"""The modules that sentence-transformers runs after the backbone, such as its pooling."""

import json
import shutil
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.weight_files import find_weight_files, list_tensors
from raymerge.models.export.source_files import read_json, write_json
from raymerge.storage.text import read_text

MODULES = "modules.json"
INPUT_SETTINGS, PROMPT_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
# The options that change an embedding or a score, and the file of each.
_OPTIONS = {
    "default_prompt_name": PROMPT_SETTINGS,
    "similarity_fn_name": PROMPT_SETTINGS,
    "truncate_dim": PROMPT_SETTINGS,
    "do_lower_case": INPUT_SETTINGS,
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# How versions before the sixth spell each way of pooling, in the order that they are joined.
_POOLING_FLAGS = {
    "cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}  # fmt: skip


class Module(NamedTuple):
    kind: str
    folder: str
    #: Those that change its output, however the library's version spelt them.
    settings: dict[str, Any]


def is_embedder(checkpoint: Checkpoint) -> bool:
    return (checkpoint.files / MODULES).is_file()


def agreed_embedders(found: Sequence[Checkpoint], named: Checkpoint | None) -> list[Checkpoint]:
    """List the checkpoints whose sentence-transformers modules are merged, which must agree."""
    found = list(filter(is_embedder, found))
    if named and found and is_embedder(named):
        return [named, *(x for x in found if x != named and _agree(x, named))]
    for first, odd in ((a, b) for a in found for b in found if not _agree(a, b)):
        raise RaymergeError(
            f"{first} and {odd} prompt, pool or project their embeddings differently. Name the "
            "checkpoint whose modules to keep as the job's `tokenizer`."
        )
    for first, odd in combinations(found, 2):
        ours, theirs = _options(first), _options(odd)
        for key in (key for key in ours if theirs.get(key, ours[key]) != ours[key]):
            raise RaymergeError(
                f"{odd.folder / _OPTIONS[key]} has {key} = {theirs[key]}, and {first} has "
                f"{ours[key]}. Name the checkpoint whose settings to keep as the job's `tokenizer`."
            )
    return found


def modules_of(checkpoint: Checkpoint) -> list[Module]:
    try:
        listed = json.loads(read_text(checkpoint.files / MODULES))
        # Only the last part of a path, so that no module is written outside the export.
        named = [(x["type"].rpartition(".")[2], Path(x["path"]).name.strip(".")) for x in listed]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise RaymergeError(f"{checkpoint.folder / MODULES} is damaged. Copy it again.") from None
    return [Module(kind, name, _settings(checkpoint, kind, name)) for kind, name in named]


def mean_weights(sources: Sequence[Checkpoint], folder: str) -> dict[str, torch.Tensor]:
    held = [list_tensors(find_weight_files(x.files / folder, _WEIGHT_FILES)) for x in sources]
    return {key: torch.stack([each[key].read() for each in held]).mean(0) for key in held[0]}


def merged_settings(sources: Sequence[Checkpoint]) -> dict[str, dict[str, Any]]:
    """Return the two files of settings, with every prompt and option, and the longest input.

    Sources differ on one only if the first is the job's `tokenizer`, which then decides.
    """
    merged = {
        name: _read(sources[0].files / name) if sources else {}
        for name in (INPUT_SETTINGS, PROMPT_SETTINGS)
    }
    inputs, prompting = merged.values()
    if lengths := list(filter(None, map(_longest_input, sources))):
        inputs["max_seq_length"] = max(lengths)
    if sources:
        prompts = _united(list(map(_prompts, sources)))
        prompting["prompts"] = (prompting.get("prompts") or {}) | prompts
        options = _united(list(map(_options, sources)))
        for key, name in _OPTIONS.items():
            if key in options or key in merged[name]:
                merged[name][key] = options.get(key)
    return merged


def write_modules(folder: Path, sources: Sequence[Checkpoint]) -> None:
    """Write the first source's modules, with the mean of the sources' weights for each."""
    first = sources[0].files
    shutil.copyfile(first / MODULES, folder / MODULES)
    for name, settings in merged_settings(sources).items():
        if any(settings.values()):
            write_json(folder / name, settings)
    for name in filter(None, (module.folder for module in modules_of(sources[0]))):
        (folder / name).mkdir(exist_ok=True)
        if (first / name / "config.json").is_file():
            write_json(folder / name / "config.json", read_json(first / name / "config.json"))
        if means := mean_weights(sources, name):
            save_file(means, folder / name / _WEIGHT_FILES[0], {"format": "pt"})


def _agree(first: Checkpoint, second: Checkpoint) -> bool:
    ours, theirs = _prompts(first), _prompts(second)
    return modules_of(first) == modules_of(second) and ours | theirs == theirs | ours


def _united(stated: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Unite dicts: keep the first one's items, and add each item that no other dict contradicts."""
    pairs = sorted((pair for each in stated[1:] for pair in each.items()), key=lambda x: x[0])
    agreed = {key: x for key, x in pairs if all(each.get(key, x) == x for each in stated)}
    return agreed | stated[0]


def _options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the options that a checkpoint sets. An empty default prompt counts as unset."""
    given = {key: _read(checkpoint.files / name).get(key) for key, name in _OPTIONS.items()}
    if given["default_prompt_name"] not in _prompts(checkpoint):
        del given["default_prompt_name"]
    return {key: value for key, value in given.items() if value is not None}


def _longest_input(source: Checkpoint) -> int | None:
    # From its sixth version on, the library keeps it with the tokenizer.
    stated = _read(source.files / INPUT_SETTINGS).get("max_seq_length")
    length = stated or _read(source.files / "tokenizer_config.json").get("model_max_length")
    return int(length) if length and length <= source.positions else None


def _prompts(checkpoint: Checkpoint) -> dict[str, str]:
    named = _read(checkpoint.files / PROMPT_SETTINGS).get("prompts") or {}
    return {name: text for name, text in named.items() if text}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _settings(checkpoint: Checkpoint, kind: str, folder: str) -> dict[str, Any]:
    given = _read(checkpoint.files / folder / "config.json") if folder else {}
    if kind != "Pooling":
        return {key: x for key, x in given.items() if x and not key.startswith("module_")}
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if given.get(f"pooling_mode_{flag}")]
    modes = given.get("pooling_mode") or flagged or "mean"
    return {
        "modes": [modes] if isinstance(modes, str) else modes,
        "include_prompt": given.get("include_prompt", True),
    }

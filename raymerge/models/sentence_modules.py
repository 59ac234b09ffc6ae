"""The modules that sentence-transformers runs after the backbone, such as its pooling."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from raymerge.errors import RaymergeError
from raymerge.models.adapter import Adapter
from raymerge.models.checkpoint import Checkpoint
from raymerge.models.heads import has_head
from raymerge.models.source_files import read_json, write_json
from raymerge.models.weight_files import find_weight_files, list_tensors
from raymerge.storage.files import read_text

_MODULES = "modules.json"
_SETTINGS = (_MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")


def embedders(experts: Sequence[Checkpoint], named: Checkpoint | None) -> list[Checkpoint]:
    """List the checkpoints whose modules the merge takes, which all have the same ones."""
    own = (
        each.base if isinstance(each, Adapter) and not _is_embedder(each) else each
        for each in experts
        if not has_head(each)
    )
    found = list(filter(_is_embedder, own))
    if named and found and _is_embedder(named):
        return [named, *(x for x in found if x != named and _pipeline(x) == _pipeline(named))]
    if odd := next((each for each in found if _pipeline(each) != _pipeline(found[0])), None):
        raise RaymergeError(
            f"{found[0]} and {odd} pool or project their embeddings differently. Name the "
            "checkpoint whose modules to keep as the job's `tokenizer`."
        )
    return found


def write_modules(folder: Path, sources: Sequence[Checkpoint]) -> None:
    """Write the first source's modules, with the mean of the sources' weights for each."""
    first = sources[0].files
    for name in filter(lambda name: (first / name).is_file(), _SETTINGS):
        shutil.copyfile(first / name, folder / name)
    for name in filter(None, (path for _, path in _modules(sources[0]))):
        (folder / name).mkdir(exist_ok=True)
        if (first / name / "config.json").is_file():
            write_json(folder / name / "config.json", read_json(first / name / "config.json"))
        files = ("model.safetensors", "pytorch_model.bin")
        held = [list_tensors(find_weight_files(each.files / name, files)) for each in sources]
        means = {key: torch.stack([each[key].read() for each in held]).mean(0) for key in held[0]}
        if means:
            save_file(means, folder / name / files[0], {"format": "pt"})


def _is_embedder(checkpoint: Checkpoint) -> bool:
    return (checkpoint.files / _MODULES).is_file()


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """List each module's class and its folder."""
    try:
        listed = json.loads(read_text(checkpoint.files / _MODULES))
        # Only the last part of a path, so that no module is written outside the export.
        return [(x["type"].rpartition(".")[2], Path(x["path"]).name.strip(".")) for x in listed]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise RaymergeError(f"{checkpoint.folder / _MODULES} is damaged. Copy it again.") from None


def _pipeline(checkpoint: Checkpoint) -> object:
    def settings(name: str) -> object:
        path = checkpoint.files / name / "config.json"
        given = read_json(path) if name and path.is_file() else {}
        # Later versions of the library spell out more of the options that are off.
        return {key: x for key, x in given.items() if x and (key, x) != ("include_prompt", True)}

    return [(kind, name, settings(name)) for kind, name in _modules(checkpoint)]

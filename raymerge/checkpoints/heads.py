"""Classification heads: all of a classifier that lies outside the merged backbone."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification

from raymerge.checkpoints.layout import Layout, find_layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError, choices_hint

HEADS_FOLDER = "heads"


def is_classifier(checkpoint: Checkpoint) -> bool:
    architectures = checkpoint.config.architectures or []
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def labels_of(head: Checkpoint) -> list[str]:
    id2label: Any = head.config.id2label
    return [str(id2label[index]) for index in sorted(id2label)]


def head_tensors(head: Checkpoint, layout: Layout) -> dict[str, torch.Tensor]:
    names = [name for name, _ in _skeleton(head).named_parameters()]
    backbone = layout.shapes
    own = [name for name in names if name.removeprefix(layout.prefix) not in backbone]
    if missing := [name for name in own if name not in head.tensors]:
        raise RaymergeError(
            f"{head} has no classification head ({missing[0]} is missing). "
            "Save it from AutoModelForSequenceClassification."
        )
    return {name: head.read(name) for name in own}


def head_for_scoring(
    model: Checkpoint, task: str, head: Checkpoint, experts: list[Checkpoint], layout: Layout
) -> Checkpoint:
    """The model's own head for this task if it has one, or else the task's `head`."""
    exported = Checkpoint(model.folder / HEADS_FOLDER / task)
    if exported.folder.is_dir() and labels_of(exported) != labels_of(head):
        raise RaymergeError(
            f"{exported} has other labels than {head}. Use the job that made this model."
        )
    # Another task's expert may have the same labels, such as LABEL_0, and mean other things.
    fits = is_classifier(model) and model not in experts and labels_of(model) == labels_of(head)
    chosen = exported if exported.folder.is_dir() else model if fits else head
    head_tensors(chosen, layout)
    return chosen


def attach_head(backbone: Any, head: Checkpoint, layout: Layout) -> Any:
    """A classifier that shares `backbone`'s tensors, and so follows every change to them."""
    model = _skeleton(head, backbone.config._attn_implementation)
    own = head_tensors(head, layout)
    _fill(model, model.named_buffers(), lambda name: _shared(backbone, layout, name))
    _fill(
        model,
        model.named_parameters(),
        lambda name: (
            torch.nn.Parameter(own[name].to(backbone.device, backbone.dtype), requires_grad=False)
            if name in own
            else _shared(backbone, layout, name)
        ),
    )
    return model.eval()


def save_head(head: Checkpoint, layout: Layout, folder: Path) -> None:
    head.config.save_pretrained(folder)
    save_file(head_tensors(head, layout), folder / "model.safetensors", {"format": "pt"})


def load_classifier(model: str | Path, task: str) -> Any:
    """The merged backbone in the folder `model` with one task's head, as a transformers model."""
    folder = Path(model).expanduser()
    tasks = sorted(path.name for path in (folder / HEADS_FOLDER).glob("*"))
    if not tasks:
        raise RaymergeError(f"{folder} has no {HEADS_FOLDER}/. Name a classifier run's model/.")
    if task not in tasks:
        raise RaymergeError(f"{folder} has no head for '{task}'. {choices_hint(task, tasks)}")
    layout = find_layout(Checkpoint(folder), generates=False)
    head = Checkpoint(folder / HEADS_FOLDER / task)
    return attach_head(AutoModel.from_pretrained(folder), head, layout)


def _skeleton(head: Checkpoint, attention: str | None = None) -> Any:
    auto_class: Any = AutoModelForSequenceClassification
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(head.config), attn_implementation=attention)


def _shared(backbone: Any, layout: Layout, name: str) -> Any:
    owner, _, leaf = name.removeprefix(layout.prefix).rpartition(".")
    return getattr(backbone.get_submodule(owner), leaf)


def _fill(model: Any, placeholders: Any, tensor_for: Callable[[str], torch.Tensor]) -> None:
    for name, _ in list(placeholders):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, tensor_for(name))

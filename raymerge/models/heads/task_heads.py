"""Task heads: all of a classifier or regressor that lies outside the merged backbone."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from raymerge.errors import RaymergeError, choices_hint
from raymerge.models.checkpoints.checkpoint import Checkpoint, padding_id
from raymerge.models.families.scorer import head_labels
from raymerge.models.heads.embedder import Embedder, SentenceEncoder
from raymerge.models.heads.sentence_modules import is_embedder
from raymerge.models.heads.zero_shot import HEAD_TENSOR, ZERO_SHOT, ZeroShotClassifier
from raymerge.models.layout.discovery import find_layout
from raymerge.models.layout.layers import Layout

HEADS_FOLDER = "heads"
_HEAD_ENDINGS = ("ForTokenClassification", "ForMultipleChoice", "ForQuestionAnswering")
_POSITIONS = ("rope_parameters", "max_position_embeddings")
_CLASSIFIER_KEYS = ("problem_type", "pad_token_id", "vocab_size")
_PROBLEMS = {"multi_label_classification": "labels", "regression": "multi-target"}
_UNSCORED = ("multi-target", "multiple-choice", "question-answering")


@dataclass(frozen=True)
class NamedHead:
    """A head to export, with the names that the job gives its classes, if it does."""

    checkpoint: Checkpoint
    classes: Sequence[str] | None = None

    @property
    def label_settings(self) -> dict[str, Any]:
        names = list(enumerate(self.classes or labels_of(self.checkpoint)))
        return {"id2label": dict(names), "label2id": {name: index for index, name in names}}


def is_classifier(checkpoint: Checkpoint) -> bool:
    kinds = ("ForSequenceClassification", "ForImageClassification", ZERO_SHOT)
    return any(name.endswith(kinds) for name in checkpoint.config.architectures or [])


def has_head(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint has a task head to export, even one that no task can score."""
    return is_classifier(checkpoint) or bool(_other_loader(checkpoint))


def _other_loader(head: Checkpoint) -> str | None:
    names = "".join(head.config.architectures or [])
    return next((f"AutoModel{ending}" for ending in _HEAD_ENDINGS if names.endswith(ending)), None)


def labels_of(head: Checkpoint) -> list[str]:
    id2label: Any = head.config.id2label
    return [str(id2label[index]) for index in sorted(id2label)]


def head_kind(head: Checkpoint) -> str:
    """Return what a head predicts: classes, labels, tags, a value, or something unsupported."""
    if loader := _other_loader(head):
        return dict(zip(_HEAD_ENDINGS, ("tags", *_UNSCORED[1:]), strict=True))[
            loader.removeprefix("AutoModel")
        ]
    if len(labels_of(head)) == 1:
        return "value"
    if is_embedder(head) and not is_classifier(head):
        return "embedding"
    return _PROBLEMS.get(getattr(head.config, "problem_type", None) or "", "classes")


def has_scorable_head(checkpoint: Checkpoint) -> bool:
    return has_head(checkpoint) and head_kind(checkpoint) not in _UNSCORED


def require_scorable(head: Checkpoint, layout: Layout) -> None:
    if isinstance(head, Embedder) or layout.generates:
        return
    if (kind := head_kind(head)) in _UNSCORED:
        raise RaymergeError(
            f"{head} has a {kind} head, which can't be scored or distilled. List it under "
            "`experts` with no task, and use `method: bmm` or a plain merge."
        )
    head_tensors(head, layout)


def head_names(head: Checkpoint, layout: Layout) -> list[str]:
    if layout.is_whole:
        return []
    if layout.family.is_zero_shot:
        return [HEAD_TENSOR]
    names = [name for name, _ in _skeleton(head, layout).named_parameters()]
    backbone = layout.shapes
    return [name for name in names if name.removeprefix(layout.names.prefix) not in backbone]


def head_tensors(head: Checkpoint, layout: Layout) -> dict[str, torch.Tensor]:
    names = head_names(head, layout)
    if missing := [name for name in names if head.shape_of(name, layout.names) is None]:
        raise RaymergeError(
            f"{head} has no classification head ({missing[0]} is missing). Save it from "
            f"{layout.family.classifier}; an adapter needs the head in `modules_to_save`."
        )
    return {name: head.tensor(name, layout.names) for name in names}


def head_for_scoring(
    model: Checkpoint, task: str, own: NamedHead, experts: list[Checkpoint], layout: Layout
) -> Checkpoint:
    """Return the model's head for this task if it has one, or else the task's `own`."""
    if isinstance(head := own.checkpoint, Embedder):
        return head
    spellings = labels_of(head), own.classes
    exported = Checkpoint(model.folder / HEADS_FOLDER / task, trusted=model.trusted)
    if exported.folder.is_dir() and labels_of(exported) not in spellings:
        raise RaymergeError(
            f"{exported} has other labels than {head}. Use the job that made this model."
        )
    # Another task's expert may have the same labels, such as LABEL_0, and mean other things.
    is_anothers = model in experts or exported.folder.parent.is_dir()
    fits = has_head(model) and not is_anothers and labels_of(model) in spellings
    chosen = exported if exported.folder.is_dir() else model if fits else head
    require_scorable(chosen, layout)
    return chosen


def attach_head(backbone: Any, head: Checkpoint, layout: Layout) -> Any:
    """Build a classifier that shares `backbone`'s tensors, and so follows every change to them."""
    if isinstance(head, Embedder):
        return SentenceEncoder(backbone, head).eval()
    head_weights = {
        name: torch.nn.Parameter(tensor.to(backbone.device, backbone.dtype), requires_grad=False)
        for name, tensor in head_tensors(head, layout).items()
    }
    if layout.family.is_zero_shot:
        return ZeroShotClassifier(backbone, head_weights[HEAD_TENSOR], head.config).eval()
    # A head may have been trained under other RoPE settings than the merge has.
    shared = {
        key: getattr(backbone.config, key) for key in _POSITIONS if hasattr(backbone.config, key)
    }
    model = _skeleton(head, layout, backbone.config._attn_implementation, shared)
    _fill(model, model.named_buffers(), lambda name: _shared(backbone, layout, name))
    _fill(
        model,
        model.named_parameters(),
        lambda name: (
            head_weights[name] if name in head_weights else _shared(backbone, layout, name)
        ),
    )
    return model.eval()


def classifier_settings(head: NamedHead, layout: Layout) -> dict[str, Any]:
    """Return the config entries that transformers needs to build a classifier with this head."""
    model = _skeleton(head.checkpoint, layout)
    given = {key: getattr(model.config, key, None) for key in _CLASSIFIER_KEYS}
    given |= {"architectures": [type(model).__name__], **head.label_settings}
    return {key: value for key, value in given.items() if value is not None}


def save_head(head: NamedHead, layout: Layout, folder: Path) -> None:
    config = copy.deepcopy(head.checkpoint.config)
    config.update(head.label_settings)
    config.save_pretrained(folder)
    tensors = {name: x.contiguous() for name, x in head_tensors(head.checkpoint, layout).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_classifier(model: str | Path, task: str, trusted: bool) -> Any:
    """Load the merged backbone in the folder `model` with one task's head."""
    folder = Path(model).expanduser()
    tasks = sorted(path.name for path in (folder / HEADS_FOLDER).glob("*"))
    is_whole = not tasks and (folder / "config.json").is_file()
    if is_whole and head_labels(Checkpoint(folder, None, trusted)):
        # Its tasks share one head.
        loader = transformers.AutoModelForSequenceClassification
        return loader.from_pretrained(folder, trust_remote_code=trusted)
    if not tasks:
        raise RaymergeError(f"{folder} has no {HEADS_FOLDER}/. Name a classifier run's model/.")
    if task not in tasks:
        raise RaymergeError(f"{folder} has no head for '{task}'. {choices_hint(task, tasks)}")
    merged, head = (
        Checkpoint(path, None, trusted) for path in (folder, folder / HEADS_FOLDER / task)
    )
    layout = find_layout(merged, generates=False)
    # A head has its own pooler if the base had none. The export's is then only a placeholder.
    *layers, rest = layout.layers
    shapes = {n: shape for n, shape in rest.shapes.items() if not head.shape_of(n, layout.names)}
    layout = replace(layout, layers=(*layers, replace(rest, shapes=shapes)))
    return attach_head(layout.load(merged, layout.dtype).requires_grad_(), head, layout)


def _skeleton(
    head: Checkpoint,
    layout: Layout,
    attention: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    config = copy.deepcopy(head.config)
    config.update(dict(settings or {}))
    if layout.token_tables and hasattr(config, "pad_token_id"):
        # The head's own padding may be a token that isn't merged.
        config.vocab_size = min(layout.token_tables.values())
        config.pad_token_id = padding_id(config)
    try:
        with torch.device("meta"):
            return getattr(
                transformers, _other_loader(head) or layout.family.classifier
            ).from_config(config, attn_implementation=attention, trust_remote_code=head.trusted)
    except ValueError:
        raise RaymergeError(
            f"{head}: transformers has no classifier for a {config.model_type} model. "
            "Check the tasks' `kind`."
        ) from None


def _shared(backbone: Any, layout: Layout, name: str) -> Any:
    owner, _, leaf = name.removeprefix(layout.names.prefix).rpartition(".")
    return getattr(backbone.get_submodule(owner), leaf)


def _fill(model: Any, placeholders: Any, tensor_for: Callable[[str], torch.Tensor]) -> None:
    for name, _ in list(placeholders):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, tensor_for(name))

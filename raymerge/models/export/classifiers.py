"""The merged backbone under one task's head, as a folder that transformers alone loads."""

from pathlib import Path

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.export.source_files import copy_code, edited_config, write_json
from raymerge.models.heads.task_heads import (
    NamedHead,
    classifier_settings,
    head_tensors,
    load_classifier,
)
from raymerge.models.layout.layers import Layout, Weights

CLASSIFIERS_FOLDER = "classifiers"
_POSITION_KEYS = ("rope_parameters", "rope_theta", "rope_scaling", "max_position_embeddings")


def with_head(backbone: Weights, head: NamedHead, layout: Layout) -> Weights:
    """Yield a classifier's tensors: the backbone's under their prefix, and then the head's."""
    own = head_tensors(head.checkpoint, layout)
    # A head has its own pooler if the base had none.
    prefixed = ((layout.names.prefix + key, tensor) for key, tensor in backbone)
    yield from ((key, tensor) for key, tensor in prefixed if key not in own)
    yield from ((key, tensor.to(layout.dtype)) for key, tensor in own.items())


def write_classifier_config(
    folder: Path, head: NamedHead, base: Checkpoint, layout: Layout
) -> None:
    has_config = (head.checkpoint.files / "config.json").is_file()
    config = edited_config(head.checkpoint if has_config else base, base, layout)
    # A head may have been trained under other RoPE settings than the merge has.
    merged = edited_config(base, base, layout)
    config = {key: value for key, value in config.items() if key not in _POSITION_KEYS}
    config |= {key: merged[key] for key in _POSITION_KEYS if key in merged}
    write_json(folder / "config.json", config := config | classifier_settings(head, layout))
    copy_code(folder, base, config)


def write_classifier(
    model: Path, task: str, head: NamedHead, base: Checkpoint, layout: Layout
) -> Path:
    """Write one task's classifier under the exported `model`, and return its folder."""
    folder = model / CLASSIFIERS_FOLDER / task
    load_classifier(model, task, base.trusted).save_pretrained(folder)
    write_classifier_config(folder, head, base, layout)
    return folder

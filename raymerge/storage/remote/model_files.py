"""Chooses the files of a checkpoint's folder that are copied to other nodes."""

from collections.abc import Collection
from fnmatch import fnmatch

_LEFTOVERS = (
    "optimizer*", "scheduler*", "rng_state*", "scaler*", "training_args.bin", "consolidated*",
    "*.h5", "*.msgpack", "*.onnx", "*.ot", "*.gguf", ".*", "optim_world_size_*", "extra_state_*",
)  # fmt: skip


def worth_sending(names: Collection[str]) -> list[str]:
    """Filter a checkpoint's files, dropping the trainer's state and weights that aren't read."""
    has_safetensors = any(fnmatch(name, "model*.safetensors") for name in names)
    unread = (*_LEFTOVERS, *(["pytorch_model*"] if has_safetensors else []))
    return [name for name in names if not any(fnmatch(name, pattern) for pattern in unread)]

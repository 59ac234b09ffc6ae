"""Refusing weights that a trainer left split among its ranks, with the command that joins them."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint

_WHOLE = ("model*.safetensors*", "pytorch_model.bin*", "adapter_model.*")


def require_joined(folder: Path) -> None:
    """Refuse a folder that has a trainer's shards in place of weights."""
    has_weights = any(any(folder.glob(pattern)) for pattern in _WHOLE)
    if not has_weights and (advice := next(_advice(folder), None)):
        raise RaymergeError(f"{folder} has no whole weights. {advice}")


def require_gathered(checkpoint: Checkpoint) -> None:
    """Refuse a model that one rank saved without the others' parts, as ZeRO-3 and FSDP can."""
    for key, stored in checkpoint.tensors.items():
        if key.endswith("_flat_param") or (key.endswith(".weight") and tuple(stored.shape) == (0,)):
            advice = next(_advice(checkpoint.folder), None)
            fix = f"Move its weight files away. {advice}" if advice else "Save it again, gathered."
            raise RaymergeError(
                f"{checkpoint}: {key} is one rank's part, since the model was saved without "
                f"gathering ZeRO-3's or FSDP's shards. {fix}"
            )


def _advice(folder: Path) -> Iterator[str]:
    # verl keeps the shards in global_step_N/actor, and the config in its huggingface/.
    actors = [folder, folder / "actor", *([folder.parent] * (folder.name == "huggingface"))]
    for actor in actors:
        is_fsdp = any(actor.glob("model_world_size_*_rank_*.pt"))
        if is_fsdp or (actor / "dist_ckpt").is_dir():
            backend = "FSDP" if is_fsdp else "Megatron"
            yield (
                f"Join verl's {backend} shards with `python -m verl.model_merger merge --backend "
                f"{backend.lower()} --local_dir {_quoted(actor)} --target_dir DIR`, and name DIR."
            )
    # DeepSpeed leaves its script beside the folder that has the ranks' files.
    for run, pattern in ((folder, "*/*_model_states.pt"), (folder.parent, "*_model_states.pt")):
        if any(folder.glob(pattern)):
            yield (
                f"Join DeepSpeed's ZeRO shards with `python {_quoted(run / 'zero_to_fp32.py')} "
                f"{_quoted(run)} {_quoted(folder)} --safe_serialization`{_config_advice(folder)}"
            )
    held = {path.parent for depth in ("", "*/") for path in folder.glob(f"{depth}*.distcp")}
    shards = sorted(path for path in held if not path.name.startswith("optim"))
    # Several are the steps of a run, of which the user must choose one.
    for path in shards if len(shards) == 1 else ():
        command = (
            f"accelerate merge-weights {_quoted(path)} {_quoted(folder)}"
            if path.name.startswith("pytorch_model_fsdp")
            else "python -m torch.distributed.checkpoint.format_utils dcp_to_torch "
            f"{_quoted(path)} {_quoted(folder / 'pytorch_model.bin')}"
        )
        yield f"Join its FSDP shards with `{command}`{_config_advice(folder)}"


def _config_advice(folder: Path) -> str:
    has_config = (folder / "config.json").is_file()
    return "." if has_config else ", and copy the model's config.json there."


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))

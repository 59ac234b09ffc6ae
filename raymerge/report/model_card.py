"""The exported model's README.md: its sources and its method. It is made to be uploaded."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.models.checkpoints.hub_names import commit_of, split_hub_name
from raymerge.report.recipe import as_yaml
from raymerge.tasks.plan import Plan

# The other keys may hold prompts, or say where the data is.
_SHOWN = ("method", "only", "polish", "export")


def model_card(
    plan: Plan, recipe: Mapping[str, Any], heads: Sequence[str], is_base: bool = False
) -> str:
    sources = [plan.base, *(expert.checkpoint for expert in plan.experts)]
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["merge", "raymerge"]}
    # The hub refuses a card whose `base_model` names anything but its own models.
    if on_hub := list(dict.fromkeys(split_hub_name(x.hub_name)[0] for x in sources if x.hub_name)):
        metadata |= {"base_model": on_hub, "base_model_relation": "merge"}
    polish = ", and then trained briefly on their outputs" if recipe["polish"] else ""
    made = f"raymerge merged these checkpoints by {_code(recipe['method']['name'])}{polish}."
    if is_base:
        made = "No merge of these checkpoints beat the base, so this model has the base's weights."
    if is_base and isinstance(plan.base, ExpertMean):
        made = "No other merge of these checkpoints beat their mean, so this model is that mean."
    parts = [
        f"---\n{as_yaml(metadata)}---",
        "# Merged model",
        f"{made} Their licences apply to it.",
        "\n".join(
            [f"- Base: {_source(plan.base)}"]
            + [
                f"- Expert {_code(expert.name)}: {_source(expert.checkpoint)}"
                for expert in plan.experts
            ]
        ),
    ]
    if heads:
        parts.append(
            f"`heads/` has a head for each of {', '.join(map(_code, heads))}. "
            "`raymerge.load_classifier(FOLDER, TASK)` puts one on this model."
        )
    is_bare = plan.job.export.classifiers is False or plan.layout.family.is_zero_shot
    if heads and not is_bare and not plan.embedders:
        others = ", and `classifiers/TASK` as each of the others" * (len(heads) > 1)
        parts.append(f"With transformers alone, it loads as {_code(heads[0])}{others}.")
    anchor = plan.anchor_checkpoint.hub_name if plan.anchor_checkpoint else None
    text = as_yaml(_without_paths({key: recipe[key] for key in _SHOWN if key in recipe}, anchor))
    fence = _backticks(text, minimum=3)
    parts += [
        "## Method",
        "The run's `recipe.yaml` has these keys, and its tasks and data besides.",
        f"{fence}yaml\n{text}{fence}",
    ]
    return "\n\n".join(parts) + "\n"


def _source(checkpoint: Checkpoint) -> str:
    if isinstance(checkpoint, ExpertMean):
        return "unknown, so the experts' mean stood in for it"
    if checkpoint.hub_name:
        return f"{_code(checkpoint.hub_name)} at `{commit_of(checkpoint)}`"
    # A path into the hub's cache ends in a commit, which names nothing.
    cached = re.search(r"models--([^/]+)/snapshots/[^/]+$", checkpoint.folder.as_posix())
    return _code(cached[1].replace("--", "/") if cached else checkpoint.folder.name)


def _without_paths(value: Any, hub_name: str | None) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(inner, hub_name) for key, inner in value.items()}
    return PureWindowsPath(value).name if isinstance(value, str) and value != hub_name else value


def _code(text: str) -> str:
    """Quote a name as Markdown code, so that it stays text whatever it holds."""
    ticks, padding = _backticks(text, minimum=1), " " * ("`" in text)
    return f"{ticks}{padding}{' '.join(text.splitlines())}{padding}{ticks}"


def _backticks(text: str, minimum: int) -> str:
    return "`" * max([minimum, *(len(run) + 1 for run in re.findall("`+", text))])

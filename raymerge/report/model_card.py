"""The exported model's README.md: its sources, and the recipe that made it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from raymerge.checkpoints.reading import Checkpoint
from raymerge.plan import Plan
from raymerge.report.recipe import as_yaml


def model_card(plan: Plan, recipe: Mapping[str, Any], heads: Sequence[str]) -> str:
    sources = [plan.base, *(expert.checkpoint for expert in plan.experts)]
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["merge", "raymerge"]}
    # The hub refuses a card whose `base_model` names anything but its own models.
    if on_hub := list(dict.fromkeys(own.hub_name for own in sources if own.hub_name)):
        metadata |= {"base_model": on_hub, "base_model_relation": "merge"}
    polish = ", and then trained briefly on their outputs" if recipe["polish"] else ""
    parts = [
        f"---\n{as_yaml(metadata)}---",
        "# Merged model",
        f"raymerge merged these checkpoints by {_code(recipe['method']['name'])}{polish}. "
        "Their licences apply to it.",
        "\n".join(
            [f"- Base: {_source(plan.base)}"]
            + [f"- Expert {_code(own.name)}: {_source(own.checkpoint)}" for own in plan.experts]
        ),
    ]
    if heads:
        parts.append(
            f"`heads/` has a head for each of {', '.join(map(_code, heads))}. "
            "`raymerge.load_classifier(FOLDER, TASK)` puts one on this model."
        )
    text = as_yaml(recipe)
    fence = _backticks(text, least=3)
    parts += [
        "## Recipe",
        "`raymerge merge` makes the model again from this job.",
        f"{fence}yaml\n{text}{fence}",
    ]
    return "\n\n".join(parts) + "\n"


def _source(checkpoint: Checkpoint) -> str:
    return _code(str(checkpoint)) + (f" at `{checkpoint.revision}`" if checkpoint.revision else "")


def _code(text: str) -> str:
    """So that a name stays text, whatever it holds."""
    ticks, padding = _backticks(text, least=1), " " * ("`" in text)
    return f"{ticks}{padding}{' '.join(text.splitlines())}{padding}{ticks}"


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])

"""The anchors that a run chooses among: several methods, or one with several sets of options."""

import inspect
from itertools import product
from typing import Any

from pydantic import ValidationError

from raymerge.config.anchor import METHOD_OPTIONS, Anchor
from raymerge.config.job import Job
from raymerge.config.job_file import JobFile, KeyPath
from raymerge.errors import choices_hint
from raymerge.methods.rules import rule_of
from raymerge.models.layout.layers import Layout

# Each is a float32 copy of the model, on disk and in the object store.
_MAX_WEIGHTS_FOR_SEVERAL = 1e9


def settle_anchor(file: JobFile, anchor: Anchor, model_type: str) -> Anchor:
    with file.blaming("method"):
        method = rule_of(anchor)
    if method.source:
        known = method.defaults
        for option in anchor.options.keys() - known.keys():
            message = f"{anchor.name} has no option '{option}'. {choices_hint(option, known)}"
            raise file.error(("method",), message)
        for option in known.keys() - anchor.options.keys():
            if known[option] is inspect.Parameter.empty:
                raise file.error(("method",), f"{anchor.name} needs `{option}`. Add it.")
    by_model = method.options_for(model_type)
    return anchor.with_options(by_model | anchor.options) if by_model else anchor


def rival_anchors(
    file: JobFile, job: Job, default: Anchor, layout: Layout, notices: list[str]
) -> dict[str, Anchor]:
    """Return a search's anchors by name, with `default` first."""
    method, asked = job.method, job.search.options
    grid: dict[str, Any] = asked or {}
    if asked is None and method.is_plain:
        searched = rule_of(default).searched
        grid = {key: values for key, values in searched.items() if key not in method.anchor.options}
        if grid and layout.solved_count > _MAX_WEIGHTS_FOR_SEVERAL:
            notices.append(
                "At this size only the scale is searched. Set `search.options` for more."
            )
            grid = {}
    return {default.name or "checkpoint": default} | _variants(file, default, grid)


def _variants(file: JobFile, default: Anchor, grid: dict[str, Any]) -> dict[str, Anchor]:
    place: KeyPath = ("search", "options")
    defaults = rule_of(default).defaults
    known = METHOD_OPTIONS.get(default.name or "", defaults)
    for option in grid.keys() - known:
        hint = choices_hint(option, known) if known else "It has none, so remove this."
        raise file.error(
            (*place, option), f"{default.name or 'a checkpoint'} has no such option. {hint}"
        )
    variants = {}
    for values in product(*grid.values()) if grid else ():
        try:
            variant = default.with_options(dict(zip(grid, values, strict=True)))
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            raise file.error((*place, *problem["loc"][:1]), f"{problem['msg']}.") from None
        if defaults | variant.options != defaults | default.options:
            settings = ", ".join(f"{option} {variant.options[option]}" for option in grid)
            variants[f"{default.name} with {settings}"] = variant
    return variants

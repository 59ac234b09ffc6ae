"""The anchors that a run chooses among: several methods, or one with several sets of options."""

import inspect
from itertools import product
from typing import Any

from pydantic import ValidationError

from raymerge.checkpoints.layout import Layout
from raymerge.errors import choices_hint
from raymerge.job import Job
from raymerge.job_anchor import METHOD_OPTIONS, Anchor
from raymerge.job_file import JobFile, KeyPath
from raymerge.methods import method_of
from raymerge.methods.ace import USUAL_EPSILONS

_RIVALS = ("tsv", "iso-c", "task-arithmetic")
# Each is a float32 copy of the model, on disk and in the object store.
_MOST_WEIGHTS_FOR_SEVERAL = 1e9


def settle_anchor(file: JobFile, anchor: Anchor, model_type: str) -> Anchor:
    with file.blaming("method"):
        method = method_of(anchor)
    if method.source:
        known = method.defaults
        for option in anchor.options.keys() - known.keys():
            message = f"{anchor.name} has no option '{option}'. {choices_hint(option, known)}"
            raise file.error(("method",), message)
        for option in known.keys() - anchor.options.keys():
            if known[option] is inspect.Parameter.empty:
                raise file.error(("method",), f"{anchor.name} needs `{option}`. Add it.")
    if anchor.name == "ace" and not anchor.epsilon and model_type in USUAL_EPSILONS:
        return anchor.with_options({"epsilon": USUAL_EPSILONS[model_type]})
    return anchor


def rival_anchors(
    file: JobFile, job: Job, usual: Anchor, layout: Layout, has_several: bool, notices: list[str]
) -> dict[str, Anchor]:
    """For a search, by name, with `usual` first. `has_several` if the run began with several."""
    method, asked = job.method, job.search.options
    is_small = layout.solved_count <= _MOST_WEIGHTS_FOR_SEVERAL or has_several
    if method.is_two_sided and "anchor" not in method.model_fields_set and asked is None:
        if is_small:
            return {name: Anchor(name=name) for name in _RIVALS}
        notices.append(
            f"At this size only one anchor is built, {usual.name}. Set `method.anchor` for another."
        )
    grid: dict[str, Any] = asked or {}
    if asked is None and method.name == usual.name:
        searched = method_of(usual).searched
        grid = {key: own for key, own in searched.items() if key not in method.anchor.options}
        if grid and not is_small:
            notices.append(
                "At this size only the scale is searched. Set `search.options` for more."
            )
            grid = {}
    return {usual.name or "checkpoint": usual} | _variants(file, usual, grid)


def _variants(file: JobFile, usual: Anchor, grid: dict[str, Any]) -> dict[str, Anchor]:
    place: KeyPath = ("search", "options")
    defaults = method_of(usual).defaults
    known = METHOD_OPTIONS.get(usual.name or "", defaults)
    for option in grid.keys() - known:
        hint = choices_hint(option, known) if known else "It has none, so remove this."
        raise file.error(
            (*place, option), f"{usual.name or 'a checkpoint'} has no such option. {hint}"
        )
    variants = {}
    for values in product(*grid.values()) if grid else ():
        try:
            variant = usual.with_options(dict(zip(grid, values, strict=True)))
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            raise file.error((*place, *problem["loc"][:1]), f"{problem['msg']}.") from None
        if defaults | variant.options != defaults | usual.options:
            settings = ", ".join(f"{option} {variant.options[option]}" for option in grid)
            variants[f"{usual.name} with {settings}"] = variant
    return variants

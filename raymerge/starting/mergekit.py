"""A mergekit configuration as a base, experts and one of our plain methods."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.job_values import Source
from raymerge.yaml_file import read_yaml

_METHODS = {
    "linear": "average",
    "task_arithmetic": "task-arithmetic",
    "ties": "ties",
    "dare_linear": "dare",
    "dare_ties": "dare-ties",
}
_READ = {"merge_method", "base_model", "models", "parameters", "tokenizer_source"}
# The last saves mergekit memory, and changes no weight.
_PARAMETERS = {"weight", "density", "normalize", "rescale", "lambda", "int8_mask"}


@dataclass
class Draft:
    base: Source
    experts: list[Source]
    method: dict[str, Any] | None = None
    tokenizer: Source | None = None
    #: Where the job will differ from what it was made of.
    notices: list[str] = field(default_factory=list)


def import_mergekit(path: Path, base: str | None) -> Draft:
    _, config = read_yaml(path)
    try:
        return _draft(config, base)
    except RaymergeError as error:
        raise RaymergeError(f"{path}: {error}") from None


def _draft(config: Any, given_base: str | None) -> Draft:
    if not isinstance(config, dict) or "merge_method" not in config:
        raise RaymergeError("there is no `merge_method`. Name a mergekit configuration.")
    if (theirs := str(config["merge_method"])) not in _METHODS:
        raise RaymergeError(f"merge_method: we have no {theirs}. Use {', '.join(_METHODS)}.")
    if not isinstance(entries := config.get("models"), list):
        raise RaymergeError("whole models are merged, not slices. List them under `models`.")
    if not (named := given_base or config.get("base_model")):
        raise RaymergeError("there is no `base_model`. Give the experts' base as BASE.")
    base, shared = _source(named, "base_model"), _parameters(config, "")
    models = []
    for index, entry in enumerate(entries):
        place = f"models.{index}."
        source = _source(entry.get("model") if isinstance(entry, dict) else None, f"{place}model")
        models.append((source, shared | _parameters(entry, place)))
    draft = Draft(base, [source for source, _ in models if source != base])
    if not draft.experts:
        raise RaymergeError("models: there is only the base. Add the experts.")
    draft.method = _method(theirs, shared, models, draft)
    draft.notices += [f"`{key}` is left out." for key in config if key not in _READ]
    if (tokenizer := config.get("tokenizer_source") or "base") == "union":
        draft.notices.append("`tokenizer_source: union` is left out. Name one as `tokenizer`.")
    elif tokenizer != "base":
        draft.tokenizer = _source(tokenizer, "tokenizer_source")
    return draft


def _method(
    theirs: str, shared: dict[str, float], models: list[tuple[Source, Any]], draft: Draft
) -> dict[str, Any]:
    def common(key: str) -> float:
        values = [own.get(key, 1.0) for source, own in models if source != draft.base]
        if len(set(values)) > 1:
            draft.notices.append(
                f"The experts differ in `{key}` ({', '.join(f'{x:g}' for x in values)}). A plain "
                f"merge has one for all, so they get the mean, and the model will differ."
            )
        return fmean(values)

    name, weight, count = _METHODS[theirs], common("weight"), len(draft.experts)
    normalises = shared.get("normalize", theirs in ("linear", "ties"))
    if theirs == "linear":
        total = sum(own.get("weight", 1.0) for _, own in models)
        if not total or not (normalises or math.isclose(total, 1, rel_tol=1e-3)):
            raise RaymergeError(f"the weights add up to {total:g}. Make that 1.")
        if len(models) == count:
            return {"name": name}
        return {"name": "task-arithmetic", "scale": round(weight / total, 8)}
    options: dict[str, Any] = {}
    if elects := name.endswith("ties"):
        options = {"combine": "mean" if normalises else "sum", "tensors": "all"}
    scale = shared.get("lambda", 1.0) * ((1 if elects else 1 / count) if normalises else weight)
    if name != "task-arithmetic" and not 0 < (density := common("density")) <= 1:
        raise RaymergeError(f"density: {density:g} isn't a share. Give one above 0, up to 1.")
    if name == "ties":
        if shared.get("rescale"):
            raise RaymergeError("parameters.rescale: our ties has none. Remove it.")
        options["density"] = round(density, 8)
    elif name.startswith("dare"):
        options["drop"] = round(1 - density, 8)
        scale *= 1 if shared.get("rescale", True) else density
        draft.notices += ["DARE's random masks won't be mergekit's."] * (density < 1)
    return {"name": name, "scale": round(scale, 8), **options}


def _parameters(holder: dict[str, Any], place: str) -> dict[str, float]:
    if not isinstance(given := holder.get("parameters") or {}, dict):
        raise RaymergeError(f"{place}parameters: this should be a mapping of keys to values.")
    numbers = {}
    for key, value in given.items():
        if key not in _PARAMETERS:
            raise RaymergeError(f"{place}parameters.{key}: we have no such setting. Remove it.")
        try:
            numbers[key] = float(value)
        except (TypeError, ValueError):
            numbers[key] = math.nan
        if not math.isfinite(numbers[key]):
            raise RaymergeError(
                f"{place}parameters.{key}: gradients and filters can't be imported. Give a number."
            )
    return numbers


def _source(reference: Any, place: str) -> Source:
    if not isinstance(reference, str) or not reference.strip("@ "):
        raise RaymergeError(f"{place}: give a folder or a hub name, as text.")
    if "+" in reference and not Path(reference).exists():
        raise RaymergeError(f"{place}: name the adapter alone, without the model and the +.")
    name, _, revision = reference.strip("@ ").partition("@")
    return Source(checkpoint=name, revision=revision or None)

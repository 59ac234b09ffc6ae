"""A mergekit configuration as a base, experts and one of our plain methods."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymerge.config.values import Source
from raymerge.config.yaml_file import read_yaml
from raymerge.errors import RaymergeError

_METHODS = {
    "linear": "average",
    "task_arithmetic": "task-arithmetic",
    "ties": "ties",
    "dare_linear": "dare",
    "dare_ties": "dare-ties",
}
_DTYPES = ("float32", "bfloat16", "float16")
_REFUSED = {
    "slices": "whole models are merged, not slices. List them under `models`",
    "modules": "whole models are merged, not modules. List them under `models`",
    "tokenizer": "we can't build one. Name one model as `tokenizer_source`",
    "chat_template": "we can't set one. Name a model that has it as `tokenizer_source`",
}
# The last saves mergekit memory, and changes no weight.
_PARAMETERS = {"weight", "density", "normalize", "rescale", "lambda", "int8_mask"}


@dataclass
class Draft:
    base: Source
    experts: list[Source]
    method: dict[str, Any] | None = None
    tokenizer: Source | None = None
    dtype: str | None = None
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
    for key in filter(config.get, _REFUSED):
        raise RaymergeError(f"{key}: {_REFUSED[key]}.")
    if not isinstance(entries := config.get("models"), list):
        raise RaymergeError("there is no list of `models`. Add one.")
    if not (named := config.get("base_model") or given_base):
        raise RaymergeError("there is no `base_model`. Give the experts' base as BASE.")
    if given_base and given_base != named:
        raise RaymergeError(f"base_model: it is {named}, and not {given_base}. Leave BASE out.")
    base, shared = _source(named, "base_model"), _parameters(config, "")
    models: dict[Source, dict[str, float]] = {}
    for index, entry in enumerate(entries):
        place = f"models.{index}."
        source = _source(entry.get("model") if isinstance(entry, dict) else None, f"{place}model")
        if source in models:
            raise RaymergeError(f"{place}model: {source.checkpoint} is given twice. Remove one.")
        models[source] = shared | _parameters(entry, place)
    if config.get("base_model") and "weight" in shared:
        # mergekit adds it to the models, where `linear` gives it the shared weight.
        models.setdefault(base, shared)
    draft = Draft(base, [source for source in models if source != base])
    if not draft.experts:
        raise RaymergeError("models: there is only the base. Add the experts.")
    draft.method = _method(theirs, shared, models, draft)
    for key in filter(config.get, ("dtype", "out_dtype")):
        if (dtype := str(config[key]).removeprefix("torch.")) not in _DTYPES:
            raise RaymergeError(f"{key}: we have no {dtype}. Use {', '.join(_DTYPES)}.")
        draft.dtype = dtype
    if (tokenizer := config.get("tokenizer_source") or "base") == "union":
        raise RaymergeError("tokenizer_source: we can't make a union. Name one model, or `base`.")
    if tokenizer != "base":
        draft.tokenizer = _source(tokenizer, "tokenizer_source")
    return draft


def _method(
    theirs: str, shared: dict[str, float], models: dict[Source, dict[str, float]], draft: Draft
) -> dict[str, Any]:
    def common(key: str) -> float:
        values = [models[source].get(key, 1.0) for source in draft.experts]
        if len(set(values)) > 1:
            raise RaymergeError(
                f"the models differ in `{key}` ({', '.join(f'{x:g}' for x in values)}), and our "
                "plain merges have one for all. Make them equal, or let a search weigh the "
                "experts: raymerge init BASE EXPERT…"
            )
        return values[0]

    name, count = _METHODS[theirs], len(draft.experts)
    if not (weight := common("weight")):
        raise RaymergeError("every `weight` is 0, which merges nothing. Give another.")
    normalises = shared.get("normalize", theirs in ("linear", "ties"))
    if theirs == "linear":
        total = sum(model.get("weight", 1.0) for model in models.values())
        if not total or not (normalises or math.isclose(total, 1, rel_tol=1e-6)):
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

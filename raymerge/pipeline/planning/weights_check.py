"""Refusing weights and varying options that name what the job doesn't have."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from raymerge.config.anchor import BASE_WEIGHT, Anchor
from raymerge.config.schedule import COMPONENTS, is_by_expert, selectors
from raymerge.errors import RaymergeError, choices_hint
from raymerge.methods.rules import rule_of
from raymerge.models.layout.layers import Layout


def check_weights(
    anchor: Anchor, names: Collection[str], experts: int, layout: Layout, notices: list[str]
) -> None:
    rule, weights = rule_of(anchor), anchor.weights or {}
    has_base = rule.weighs_base and BASE_WEIGHT in weights.keys() - names
    for unknown in weights.keys() - names - {BASE_WEIGHT if has_base else None}:
        raise RaymergeError(f"no expert is named '{unknown}'. {choices_hint(unknown, names)}")
    if rule.max_models and experts + has_base > rule.max_models:
        raise RaymergeError(f"{anchor.name} takes {rule.max_models} models. Use multi-slerp.")
    schedules = list(weights.values())
    is_model_wide = anchor.trim == "model" or anchor.name in ("doge", "localize-and-stitch")
    for key, given in anchor.options.items():
        if isinstance(given, dict | list):
            by_expert = is_by_expert(given, names)
            if is_model_wide or (by_expert and key not in rule.by_expert):
                raise RaymergeError(f"{anchor.name} has one `{key}` for all here. Give a number.")
            schedules += given.values() if by_expert and isinstance(given, dict) else [given]
    tensors = list(map(layout.names.saved, layout.shapes))
    for key in dict.fromkeys(key for schedule in schedules for key in selectors(schedule)):
        if key not in COMPONENTS and not any(fnmatchcase(name, key) for name in tensors):
            if "*" not in key:
                hint = choices_hint(key, [*COMPONENTS, *names])
                raise RaymergeError(f"'{key}' is no component, or stands beside experts. {hint}")
            notices.append(f"The pattern {key} matches no tensor's name.")

"""The merge rules by name. Each entry of `METHOD_OPTIONS` has a module that defines a `RULE`.

A rule takes the experts' task vectors for one tensor, and gives the merged task vector. Each is
read from disk when it is asked for, so a rule that keeps none of them, nor a view of one, takes
the same memory for any number of experts.
"""

from functools import cache
from importlib import import_module

from raymerge.config.anchor import METHOD_OPTIONS, Anchor, installed_methods
from raymerge.methods.rules.average import average
from raymerge.methods.rules.plug_ins import installed_method
from raymerge.methods.rules.rule import MergeRule
from raymerge.tasks.plan import Plan


@cache
def rule_named(name: str) -> MergeRule:
    if name not in METHOD_OPTIONS:
        return installed_method(installed_methods()[name])
    module = name.replace("-", "_").replace("+", "_plus")
    rule: MergeRule = import_module(f"{__package__}.{module}").RULE
    return rule


def rule_of(anchor: Anchor) -> MergeRule:
    # A checkpoint is the mean of itself.
    return rule_named(anchor.name) if anchor.name else MergeRule(average)


def given_scale(anchor: Anchor) -> float:
    if anchor.scale is not None:
        return anchor.scale
    # A sum's usual scale stands in for the weights that it wasn't given.
    usual = rule_of(anchor).default_scale
    return max(usual, 1.0) if anchor.weights else usual


def collects_grams(plan: Plan) -> bool:
    """Whether the run stores activation Grams. A rule that is built whole makes its own."""
    rules = (rule for rule in map(rule_of, plan.anchors.values()) if not rule.is_built_whole)
    return plan.job.method.needs_grams or any(rule.needs_grams for rule in rules)


def needs_teachers(plan: Plan) -> bool:
    """Whether any of the run's anchors is built from the experts' outputs."""
    return any(rule_of(anchor).needs_teachers for anchor in plan.anchors.values())


def streams_anchor(plan: Plan) -> bool:
    """Whether the anchor goes straight into the export, since nothing else reads it."""
    method = plan.job.method
    return method.is_plain and rule_of(method.anchor).is_quick and not (plan.tasks or plan.polish)

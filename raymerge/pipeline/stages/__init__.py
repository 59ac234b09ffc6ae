"""The stages that all methods share, in the runs that each solver's list is made of."""

from importlib import import_module
from typing import TYPE_CHECKING

from raymerge.methods.rules import needs_teachers
from raymerge.tasks.plan import Plan

if TYPE_CHECKING:
    from raymerge.pipeline.stages.stage import Stage

SOLUTION = ["solution_layers", "default_settings"]
SEARCH = ["trials", "finalists"]
TUNED_POLISH = ["polish_trials", "polish_finalists", "tuned_polish", "polish_choice"]
POLISH = ["polish", "polished_layers", "polish_choice"]
DELIVERY = [
    "validation",
    "best",
    "lora",
    "export",
    "pareto_front",
    "scores",
]


def anchoring(plan: Plan, *from_grams: "Stage") -> "list[Stage | str]":
    """List the stages up to the solver's own. They give a scored model as early as they can."""
    choice = ["references", "anchor_layers", "anchor_choice", "fixed_anchor", "test_references"]
    if needs_teachers(plan):
        return ["grams", *from_grams, "teacher_outputs", "anchors", *choice]
    return ["grams", *from_grams, "anchors", *choice, "teacher_outputs"]


def stage_named(module: str) -> "Stage":
    stage: Stage = import_module(f"{__name__}.{module}").STAGE
    return stage

"""A hash for each job key that shapes a score or a model: of contents, so files may move."""

import math
from typing import Any

from raymerge.config.tasks import SPLITS
from raymerge.config.values import as_grid
from raymerge.evaluation.prediction_cache import judge_key
from raymerge.methods.rules import rule_of
from raymerge.models.export.end_tokens import decoding_fingerprint
from raymerge.storage.store.artifacts import Store, digest
from raymerge.tasks.plan import Plan
from raymerge.tasks.task import Task
from raymerge.training.distiller import polish_steps

EARLY_POLISH = "polish before its trials"
TUNED_POLISH = "polish for its trials"
RATES = "polish.rate_factor"
# Keys that an identity has only if the job sets them.
_IF_SET = (
    EARLY_POLISH, ".scorer", ".sampling", "only", "search.options", ".head", "hold_out",
    "export.lora", "share_head", "chat template", "write_rows", "unfinished_answers", TUNED_POLISH,
)  # fmt: skip
_LATER_POLISH_KEYS = "replanned", "tune", "step_factor", "balance", "temperature"
_POLISH_KEYS_IF_SET = "first", "stop_at", "rate_factor", *_LATER_POLISH_KEYS
# A journal has a hash for each of these. These values stand where the method has no such option.
_OTHER_METHODS_OPTIONS = {
    "ridge": as_grid(math.inf), "scale": as_grid(1.0), "statistics": None, "mix": 0.5,
    "factorisation": "auto", "rounds": 8, "moments": "auto", "rank": None, "reach": as_grid(1.0),
    "emphasis": {},
}  # fmt: skip
Identity = dict[str, str]


def changed_keys(recorded: Identity, identity: Identity) -> list[str]:
    """Compare the keys that a journal has, since the first release recorded fewer."""
    keys = [*recorded, *(key for key in identity.keys() - recorded if key.endswith(_IF_SET))]
    return [key for key in keys if identity.get(key) != recorded.get(key)]


def identity_of(plan: Plan, command: str, engine: str, store: Store) -> Identity:
    job, method = plan.job, plan.job.method
    parts: dict[str, Any] = {
        "base": store.fingerprint(plan.base),
        "engine": engine,
        "precision": job.precision,
        "set of experts": [store.fingerprint(expert.checkpoint) for expert in plan.experts],
        "set of calibration rows": [expert.calibration for expert in plan.experts],
        "set of lessons": [
            (
                store.fingerprint(calibration_set.teacher),
                [row.identity() for row in calibration_set.rows],
            )
            for calibration_set in plan.calibration_sets
            if method.distils
        ],
        "choice of anchor": len(plan.anchors) > 1,
        "set of rows for the anchor": [
            [row.identity() for row in calibration_set.rows]
            for calibration_set in plan.calibration_sets
            if rule_of(method.anchor).needs_teachers
        ],
        "version of the method's code": rule_of(method.anchor).source,
        "export.dtype": plan.layout.dtype,
        "preset": job.preset,
        "objective": job.objective.model_dump(
            exclude=None if job.objective.length_penalty else {"length_penalty"}
        ),
        "set of tasks": [task.name for task in plan.tasks],
        "method.anchor": (
            method.anchor.model_dump(exclude={"checkpoint", "revision"}, exclude_none=True),
            plan.anchor_checkpoint and store.fingerprint(plan.anchor_checkpoint),
            *method.anchor.schedules,
        ),
    }
    for key, value in (_OTHER_METHODS_OPTIONS | method.identity()).items():
        parts[f"method.{key}"] = value
    for key, value in job.search.model_dump(
        exclude={"trials", "time", "finalists", "options", "rung_timeout"}
    ).items():
        parts[f"search.{key}"] = value
    if plan.tokenizer and plan.layout.generates:
        parts["tokenizer or end token"] = decoding_fingerprint(store, plan.base, plan.tokenizer)
        parts["control_tokens"] = job.control_tokens
    polish = plan.polish
    if polish and "temperature" not in polish.model_fields_set:
        polish = polish.with_defaults(temperature=None)
    if polish and polish.rate_factor and "rate_factor" not in polish.model_fields_set:
        # A migration set it, so the identity stays what the earlier release recorded.
        polish = polish.with_defaults(rate_factor=None)
    elif polish and (command == "merge" or polish.first):
        parts[RATES] = polish.rate_factor
    if command == "merge":
        # A search may change these as it goes on, since its trials don't depend on them.
        parts["polish"] = polish and polish.model_dump(
            exclude={key for key in _POLISH_KEYS_IF_SET if not getattr(polish, key)}
        )
        parts["polish.steps"] = plan.polish and polish_steps(plan)
        parts["tokenizer"] = plan.tokenizer and store.tokenizer_fingerprint(plan.tokenizer)
        parts["set of rows for the polish"] = [
            [row.identity() for row in calibration_set.rows]
            for calibration_set in plan.calibration_sets
            if plan.polish
        ]
    elif polish and (polish.first or polish.tune):
        keys = polish.model_dump(exclude={x for x in _LATER_POLISH_KEYS if not getattr(polish, x)})
        parts[EARLY_POLISH if polish.first else TUNED_POLISH] = keys, polish_steps(plan)
    if "options" in job.search.model_fields_set:
        parts["search.options"] = job.search.options
    if job.only:
        parts["only"] = job.only.model_dump()
    if plan.mean_head or (plan.layout.family.merges_head and plan.layout.family.takes_rows):
        parts["share_head"] = True
    if any(task.spec.written for task in plan.tasks):
        parts["write_rows"] = True
    if plan.has_answers_to_write and job.unfinished_answers == "keep":
        parts["unfinished_answers"] = True
    if job.export.lora:
        parts["export.lora"] = True
    if any(task.stands_for for task in plan.tasks):
        parts["hold_out"] = job.hold_out
    taught = [(each.teacher, each.rows) for each in plan.calibration_sets]
    taught += [(x.expert or plan.base, x.examples.get("validation", [])) for x in plan.tasks]
    if own := [
        x.own[teacher].identity() for teacher, rows in taught for x in rows if teacher in x.own
    ]:
        parts["expert's own chat template"] = own
    for task in plan.tasks:
        settings = task.spec.model_dump(include={"group", "weight", "floor", "max_new_tokens"})
        settings |= {"stop": task.stop, "expert": task.expert and store.fingerprint(task.expert)}
        settings |= {s: [row.identity() for row in task.examples.get(s, [])] for s in SPLITS}
        if task.head and task.head not in (task.expert, plan.base):
            settings["head"] = store.fingerprint(task.head)
        if not task.scorer.is_exact:
            settings["scorer"] = _scorer_identity(task, store)
        if task.sampling:
            settings["sampling"] = task.sampling.model_dump()
        if task.kind.generates:
            settings["limit on length"] = task.limits
        if judging := task.scorer.judging:
            settings["scorer.judge"] = judge_key(judging, store)
        parts |= {f"tasks.{task.name}.{key}": value for key, value in settings.items()}
    return {key: digest(value) for key, value in parts.items()}


def _scorer_identity(task: Task, store: Store) -> object:
    spec, judging = task.spec, task.scorer.judging
    return (
        spec.scorer.model_dump(exclude={"judge", "function", "endpoint"}, exclude_defaults=True),
        spec.lm_eval and (spec.lm_eval.metric, spec.lm_eval.filter),
        judging and (store.fingerprint(judging.model), judging.settings),
        task.scorer.identity(),
    )

"""Writes out, as ordinary job keys, the defaults that an earlier release began a run with."""

from raymerge.config.anchor import Anchor
from raymerge.config.job import Job, Polish
from raymerge.config.migration import with_first_defaults, with_fixed_rates
from raymerge.methods.rules import rule_of
from raymerge.pipeline.identity import EARLY_POLISH, RATES, Identity
from raymerge.report.result import read_result
from raymerge.searching.journal import Journal, Record
from raymerge.storage.store.artifacts import digest
from raymerge.tasks.plan import Plan

TEST_ROWS = "test_rows"
_FIRST_ROUNDS, _FIRST_TRIALS = 8, 24


def is_first_release(header: Record) -> bool:
    return "export.dtype" not in header["identity"]


def migrated_job(job: Job, header: Record, anchor: Record | None) -> Job:
    """Return the job of a run that has scores, with the choices that those scores rest on."""
    recorded = header["identity"]
    # An identity has each of these only where it has had an effect.
    unused = {"hold_out": 0.0, "share_head": False, "write_rows": 0, "unfinished_answers": "drop"}
    is_open = unused.keys() - recorded.keys() - job.model_fields_set
    job = job.model_copy(update={key: unused[key] for key in is_open})
    has_polish = EARLY_POLISH in recorded or recorded.get("polish", digest(None)) != digest(None)
    if has_polish and RATES not in recorded:
        job = with_fixed_rates(job)
    if EARLY_POLISH in recorded and (polish := job.polish or Polish()).first is None:
        # Or a budget would take away the trials that the run has.
        job = job.with_defaults(polish=polish.with_defaults(first=True))
    had_tsv = recorded["method.anchor"] == digest(({"name": "tsv"}, None))
    if (had_tsv or is_first_release(header)) and "anchor" not in job.method.model_fields_set:
        job = job.with_defaults(method=job.method.with_defaults(anchor=Anchor(name="tsv")))
    if header["command"] != "search" or not is_first_release(header):
        return job
    job, method, search = with_first_defaults(job), job.method, job.search
    had_several = recorded["choice of anchor"] == digest(True) and search.options is None
    if had_several and method.is_plain:
        searched = rule_of(method.anchor).searched.items()
        grid = {key: list(values) for key, values in searched if key not in method.anchor.options}
        return job.with_defaults(search=search.with_defaults(options=grid))
    if method.name != "two-sided" or recorded["method.name"] != digest(method.name):
        return job
    if had_several and anchor and "anchor" not in method.model_fields_set:
        method = method.with_defaults(anchor=Anchor(name=anchor["name"]))
    if "rounds" not in method.model_fields_set:
        method = method.model_copy(update={"rounds": _FIRST_ROUNDS})
    if search.trials is None and not search.time:
        search = search.with_defaults(trials=_FIRST_TRIALS)
    polish = job.polish or Polish()
    polish = polish.with_defaults(first=bool(polish.first))
    return job.with_defaults(method=method, search=search, polish=polish)


def migrated_identity(journal: Journal, identity: Identity, plan: Plan) -> Identity:
    """Return the identity that a journal has, as today's release would have recorded it."""
    assert journal.header
    recorded: Identity = journal.header["identity"]
    if not is_first_release(journal.header):
        return recorded
    recorded = recorded | {"export.dtype": digest(plan.layout.base_dtype)}
    if plan.job.shared_rows == "train":
        # That release counted test rows which are left out now, so the next start records ours.
        recorded = {key: x for key, x in recorded.items() if not key.endswith(".test")}
        recorded |= journal.choices.get(TEST_ROWS, {})
    if journal.header["command"] == "merge":
        polish = (read_result(journal.path.parent) or {}).get("polish", {})
        recorded["polish.steps"] = digest(polish.get("steps"))
    has_its_anchor = journal.anchor and journal.anchor["name"] in plan.anchors
    is_unset = "anchor" not in plan.job.method.model_fields_set
    if recorded["choice of anchor"] == digest(True) and has_its_anchor and is_unset:
        recorded |= {key: identity[key] for key in ("choice of anchor", "method.anchor")}
    return recorded

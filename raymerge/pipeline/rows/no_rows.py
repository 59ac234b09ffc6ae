"""Turns a search that has too few rows to choose by into the one merge that suits it."""

from dataclasses import replace

from raymerge.config.job import Polish
from raymerge.config.method import parse_method
from raymerge.pipeline.planning.planner import Checked
from raymerge.pipeline.rows.needs import own_rows

# With fewer, a held-out fifth is too little to tell models apart, and is missed in the statistics.
_LEAST_TO_SEARCH = 32


def as_a_merge(checked: Checked) -> Checked | None:
    """Return the job to merge in the place of the search, or None if it has rows to choose by."""
    inputs, job = checked.inputs, checked.inputs.file.job
    if job.has_validation:
        return None
    counts = {expert.name: own_rows(inputs, each) for each, expert in inputs.experts.items()}
    if min(counts.values()) >= _LEAST_TO_SEARCH:
        notice = "With no validation rows and `hold_out: 0`, one merge is made, and no search."
        return replace(checked, notices=[*checked.notices, notice]) if job.hold_out == 0 else None
    lacking = [name for name, count in counts.items() if not count]
    notice = "There are too few rows to choose by, so one merge is made, and no search."
    if lacking:
        notice = (
            f"There are no rows for {', '.join(lacking)}, so one merge is made with no data, and "
            "nothing measures it. Give each a task with `calibration` rows, which need no labels. "
            "On eight text classifiers, no rows kept 93% of the experts' accuracy, eight rows "
            "each added under a point, and a few hundred each kept 99%."
        )
    if job.method.distils and not job.method.model_fields_set:
        # With so few rows, a second round or a polish would only fit their noise.
        method = parse_method({"rounds": 1}).with_defaults(anchor=job.method.anchor)
        job = job.with_defaults(method=parse_method("tsv") if lacking else method)
    if job.polish and job.polish.keep != "always":
        job = job.with_defaults(polish=Polish(steps=0))
    inputs = replace(inputs, file=replace(inputs.file, job=job))
    return replace(checked, inputs=inputs, notices=[*checked.notices, notice])

"""The rounds, the trials and the order of the polish, where a job leaves them open."""

from raymerge.config.job import Job, Polish
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.plan import Command


def settle_effort(
    job: Job, polish: Polish | None, command: Command, as_first_release: bool
) -> tuple[Job, Polish | None, bool]:
    """Return the job, its polish, and whether the rounds stop once they gain little."""
    method, search = job.method, job.search
    if as_first_release or not method.is_two_sided:
        return job, polish, False
    is_open = "rounds" not in method.model_fields_set
    if polish and is_open and not (job.tasks and kind_of(job.tasks[0]).generates):
        # Under heads, a second round's seconds gain more when they go to the polish.
        method = method.with_defaults(rounds=1)
    if polish and search.trials is None and not search.time and not _needs_trials(job):
        search = search.with_defaults(trials=0)
    if polish and polish.first is None and command == "search" and search.trials != 0:
        polish = polish.with_defaults(first=True)
    return job.with_defaults(method=method, search=search), polish, is_open


def _needs_trials(job: Job) -> bool:
    """Whether the objective asks for what nearness to the experts doesn't give."""
    generates = any(kind_of(task).generates for task in job.tasks)
    return generates or job.objective.name == "worst" or any(map(job.floor_of, job.tasks))

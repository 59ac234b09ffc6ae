"""The `raymerge` command. Each imports what it needs when it runs, so that --help is quick."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import raymerge
from raymerge.storage.output.folder import JOURNAL
from raymerge.storage.remote.bucket import StoragePath, as_storage_path

app = typer.Typer(
    help="Merge fine-tuned models, with a Bayesian search on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobPath = Annotated[Path, typer.Argument(metavar="JOB", help="The job's YAML file.")]
Out = Annotated[
    str, typer.Option(metavar="DIR", help="The folder or bucket URI for the model and results.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a job key, as in search.trials=50."),
]
Address = Annotated[
    str | None, typer.Option(help="Join the Ray cluster at this host:port, or `auto`.")
]
Budget = Annotated[
    str | None, typer.Option(metavar="TIME", help="End the whole run in this time, such as 10m.")
]


def _on_verbose(is_verbose: bool) -> bool:
    if is_verbose:
        from raymerge.report.logs import show_debug_lines

        show_debug_lines()
    return is_verbose


Verbose = Annotated[
    bool,
    typer.Option("--verbose", callback=_on_verbose, help="Show every line of run.log."),
]


@app.command()
def init(
    base: Annotated[str | None, typer.Argument(help="The model that was fine-tuned.")] = None,
    experts: Annotated[list[str] | None, typer.Argument(help="Its fine-tunes.")] = None,
    mergekit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Import this mergekit configuration.")
    ] = None,
    no_base: Annotated[
        bool, typer.Option("--no-base", help="Take every name as an expert, and find their base.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="JOB", help="The file to write.")] = Path("job.yaml"),
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the checkpoints' Python files run.")
    ] = False,
) -> None:
    """Write a commented job file for these checkpoints, each a folder, hub name or pattern."""
    if out.exists():
        raise raymerge.RaymergeError(f"{out} would be overwritten. Choose another --out.")
    from raymerge.cli.first_job import draft_of, write_first_job
    from raymerge.cli.mergekit import import_mergekit

    draft = None
    if mergekit and not experts and not no_base:
        draft = import_mergekit(mergekit, base)
    elif base and all(experts or []) and not mergekit:
        draft = draft_of([base, *(experts or [])], no_base)
    if draft is None:
        raise raymerge.RaymergeError(
            "give a base and its experts, experts with --no-base, or else --mergekit FILE."
        )
    can_search = write_first_job(draft, out, trust_remote_code)
    for notice in draft.notices:
        print(notice, file=sys.stderr)
    job = shlex.quote(str(out))
    if draft.method or not can_search:
        print(f"Wrote {out}. To make its model, run:\n\n    raymerge merge {job} --out merged")
    else:
        print(f"Wrote {out}. Any data that you add there makes the merge better. Run:\n")
        print(f"    raymerge search {job} --out searched")


@app.command()
def search(
    job: Annotated[
        str, typer.Argument(metavar="JOB", help="The job's YAML file, or the base of the experts.")
    ],
    out: Out,
    experts: Annotated[
        list[str] | None,
        typer.Argument(help="Fine-tunes of the base. Their job is written to DIR/job.yaml."),
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Try every stage on a few rows, into DIR/smoke.")
    ] = False,
    budget: Budget = None,
    finish: Annotated[
        bool, typer.Option("--finish", help="Export the best model of a stopped search now.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Search for the best merge. The same command again resumes or extends the search."""
    keys = _keys(overrides, budget)
    path = Path(job)
    if experts:
        from raymerge.cli.first_job import job_in_folder

        path = job_in_folder(
            [job, *experts], as_storage_path(out), bool(keys.get("trust_remote_code"))
        )
    try:
        result = raymerge.search(
            path, out, overrides=keys, address=address, smoke=smoke, finish=finish
        )
    except KeyboardInterrupt:
        has_begun = (as_storage_path(out) / JOURNAL).exists()
        hint = " With --finish, it exports the best so far." * has_begun
        print(f"The same command goes on.{hint}", file=sys.stderr)
        raise
    _show(result, as_storage_path(out) / "smoke" if smoke else as_storage_path(out))
    if smoke:
        print("Every stage ran. These scores mean nothing: run the command without --smoke.")


@app.command()
def merge(
    job: JobPath,
    out: Out,
    overrides: Overrides = None,
    address: Address = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that another job made in DIR.")
    ] = False,
    budget: Budget = None,
    verbose: Verbose = False,
) -> None:
    """Make one merge, with no search. A run's recipe.yaml is such a job."""
    keys = _keys(overrides, budget)
    result = raymerge.merge(job, out, overrides=keys, address=address, overwrite=overwrite)
    _show(result, as_storage_path(out))


@app.command()
def compare(
    job: JobPath,
    out: Out = "raymerge-compare",
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method", metavar="METHOD", help="Only these: ties, or '{name: wudi, steps: 100}'."
        ),
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    verbose: Verbose = False,
) -> None:
    """Tune each method on validation rows, and show them in one table with their times."""
    from raymerge.config.job_file import load_job

    load_job(job, keys := _keys(overrides))
    from rich.console import Console

    from raymerge.pipeline.compare import compare_methods, comparison_table

    compared = compare_methods(job, keys, methods, as_storage_path(out), address)
    console = Console(markup=False, highlight=False, emoji=False, width=120)
    console.print(comparison_table(compared), f"\nEach method's model and recipe: {out}")


@app.command("eval")
def evaluate(
    job: JobPath,
    model: Annotated[str, typer.Option(metavar="DIR", help="A checkpoint folder or hub name.")],
    overrides: Overrides = None,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    verbose: Verbose = False,
) -> None:
    """Score any checkpoint on the job's tasks."""
    keys = _keys(overrides)
    result = raymerge.evaluate(job, model, overrides=keys, address=address)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        _show(result)


@app.command()
def report(
    out: Annotated[str, typer.Argument(metavar="DIR", help="A run's folder or bucket URI.")],
) -> None:
    """Write DIR/report.html from what the run has so far."""
    from raymerge.report.page import write_report

    print(write_report(as_storage_path(out)))


@app.command()
def store(
    folder: Annotated[
        str | None,
        typer.Argument(metavar="[DIR]", help="A job's `store`, if it isn't the default one."),
    ] = None,
    clean: Annotated[bool, typer.Option("--clean", help="Free what no live run holds.")] = False,
) -> None:
    """List the store's entries by size and last use."""
    from raymerge.report.store_table import show_store

    show_store(as_storage_path(folder) if folder else None, clean)


@app.command()
def schema() -> None:
    """Print the job file's JSON Schema, for editors."""
    from raymerge.config.schema import job_schema

    print(job_schema(), end="")


@app.command()
def check(
    job: JobPath,
    overrides: Overrides = None,
    configs_only: Annotated[
        bool, typer.Option("--configs-only", help="Stop after the plan: fetch no weights.")
    ] = False,
    gpus: Annotated[int | None, typer.Option(min=0, help="Plan for this many GPUs.")] = None,
    gpu_gb: Annotated[float | None, typer.Option(min=1, help="Of this size each.")] = None,
    memory_gb: Annotated[float | None, typer.Option(min=1, help="Plan for this memory.")] = None,
    disk_gb: Annotated[float | None, typer.Option(min=1, help="Plan for this free disk.")] = None,
    budget: Budget = None,
) -> None:
    """Plan a job's memory and disk, refuse it if it can't fit, and validate it."""
    from raymerge.config.job_file import load_job

    file = load_job(job, _keys(overrides, budget))
    from raymerge.pipeline.check import check_job

    given = {"gpus": gpus, "gpu_gb": gpu_gb, "memory_gb": memory_gb, "disk_gb": disk_gb}
    for line in check_job(file, str(job), configs_only, given):
        print(line, flush=True)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for it all.")] = Path(
        "raymerge-demo"
    ),
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Train six small experts, and search for their best merge."""
    keys = _keys(overrides)
    from raymerge.cli.demo.preparation import prepare_demo

    _show(raymerge.search(prepare_demo(out), out / "run", overrides=keys), out / "run")


@app.command()
def doctor(
    wide: Annotated[
        bool, typer.Option("--wide", help="Time each stage at an 8B model's widths instead.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Take a random model through every stage and method, and compare the GPU with the CPU."""
    from raymerge.cli.doctor.examination import examine

    if not examine(wide, verbose):
        raise typer.Exit(1)


def _keys(overrides: list[str] | None, budget: str | None = None) -> dict[str, Any]:
    from raymerge.config.job_file import parse_overrides

    return parse_overrides(overrides or []) | ({"budget": budget} if budget else {})


def _show(result: dict[str, Any], out: StoragePath | None = None) -> None:
    from raymerge.report.summary import show

    show(result, out)

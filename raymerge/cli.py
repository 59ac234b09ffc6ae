"""The `raymerge` command."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import raymerge
from raymerge.errors import without_secrets
from raymerge.job_file import load_job, parse_overrides
from raymerge.job_tasks import SPLITS
from raymerge.storage.bucket import Place, as_place

app = typer.Typer(
    help="Merge fine-tuned models, with a Bayesian search on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobPath = Annotated[Path, typer.Argument(metavar="JOB", help="The job's YAML file.")]
Out = Annotated[
    str, typer.Option(metavar="DIR", help="The folder or s3:// URI for the model and results.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a job key, as in search.trials=50."),
]
Address = Annotated[
    str | None, typer.Option(help="Join the Ray cluster at this host:port, or `auto`.")
]


@app.command()
def search(
    job: JobPath,
    out: Out,
    overrides: Overrides = None,
    address: Address = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Try every stage on a few rows, into DIR/smoke.")
    ] = False,
) -> None:
    """Search for the best merge. The same command again resumes or extends the search."""
    keys = parse_overrides(overrides or [])
    result = raymerge.search(job, out, overrides=keys, address=address, smoke=smoke)
    _show(result, as_place(out) / "smoke" if smoke else as_place(out))
    if smoke:
        print("Every stage ran. These scores mean nothing: run the command without --smoke.")


@app.command()
def merge(job: JobPath, out: Out, overrides: Overrides = None, address: Address = None) -> None:
    """Make one merge, with no search. A run's recipe.yaml is such a job."""
    keys = parse_overrides(overrides or [])
    _show(raymerge.merge(job, out, overrides=keys, address=address), as_place(out))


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
) -> None:
    """Tune each method on validation rows, and show them in one table with their times."""
    keys = parse_overrides(overrides or [])
    load_job(job, keys)
    from rich.console import Console

    from raymerge.comparing import compare_methods, comparison_table

    compared = compare_methods(job, keys, methods, as_place(out), address)
    console = Console(markup=False, highlight=False, emoji=False, width=120)
    console.print(comparison_table(compared), f"\nEach method's model and recipe: {out}")


@app.command("eval")
def evaluate(
    job: JobPath,
    model: Annotated[str, typer.Option(metavar="DIR", help="A checkpoint folder or hub name.")],
    overrides: Overrides = None,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Score any checkpoint on the job's tasks."""
    keys = parse_overrides(overrides or [])
    result = raymerge.evaluate(job, model, overrides=keys, address=address)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        _show(result)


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
) -> None:
    """Plan a job's memory and disk, refuse it if it can't fit, and validate it."""
    file = load_job(job, parse_overrides(overrides or []))
    from raymerge.checking import check_job

    given = {"gpus": gpus, "gpu_gb": gpu_gb, "memory_gb": memory_gb, "disk_gb": disk_gb}
    for line in check_job(file, str(job), configs_only, given):
        print(line, flush=True)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for it all.")] = Path(
        "raymerge-demo"
    ),
    overrides: Overrides = None,
) -> None:
    """Train four small experts, and search for their best merge."""
    keys = parse_overrides(overrides or [])
    from raymerge.demo.preparation import prepare_demo

    _show(raymerge.search(prepare_demo(out), out / "run", overrides=keys), out / "run")


def _show(result: dict[str, Any], out: Place | None = None) -> None:
    from rich.console import Console

    from raymerge.report.result import score_table

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for split in SPLITS:
        if table := score_table(result["scores"], split):
            console.print(table, "")
    if summary := result.get("search"):
        if summary["winner"] != "anchor":
            console.print(f"Trial {summary['winner']} won, of {summary['trials']}.")
        elif summary["trials"]:
            console.print("No trial beat the anchor on validation rows, so it is the result.")
        if summary["at_bounds"]:
            console.print(
                f"At the edge of their ranges: {', '.join(summary['at_bounds'])}. "
                "A wider search.ridge or search.scale may do better."
            )
        if out and len(summary["front"]) > 1:
            console.print(f"Recipes for {len(summary['front'])} trade-offs: {out / 'front'}")
    if polish := result.get("polish"):
        verdict = "kept" if polish["kept"] else "dropped: it didn't help on validation rows"
        console.print(f"The polish, {polish['steps']} steps of training, was {verdict}.")
    if posterior := result.get("posterior"):
        for split in filter(posterior.get, SPLITS):
            single, drawn = posterior[split]["merged"], posterior[split]["draws"]
            console.print(
                f"Calibration error on {split} rows: {single['calibration_error']:.4f}, and "
                f"{drawn['calibration_error']:.4f} over {posterior['samples']} posterior draws."
            )
    if objective := result.get("objective"):
        if not objective["labels"]:
            console.print("Validation scores are agreement with the experts, not accuracy.")
        if broken := objective["broken_floors"]:
            console.print(f"Below their floors on validation rows: {', '.join(broken)}.")
    if hours := result.get("gpu_hours"):
        console.print(f"GPU-hours: {hours:.2f}")
    if out:
        console.print(f"Model: {out / 'model'}\nRecipe: {out / 'recipe.yaml'}")


def main() -> None:
    # As for Ctrl-C, so that the output is left free for the next start.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="raymerge")
    except (raymerge.RaymergeError, OSError) as error:
        print(f"error: {without_secrets(str(error))}", file=sys.stderr)
        sys.exit(1)

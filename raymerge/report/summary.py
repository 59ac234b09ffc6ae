"""What a command prints when it ends."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from raymerge.config.tasks import SPLITS
from raymerge.models.families import family_named
from raymerge.report.findings import provided_rows, sampled_models, scored_splits, tasks_without
from raymerge.report.result import Result, score_table
from raymerge.storage.output.folder import REPORT
from raymerge.storage.remote.bucket import StoragePath

_COUNTED = ("merged", "experts")


def show(result: Result, out: StoragePath | None = None) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for split in SPLITS:
        if table := score_table(result["scores"], split):
            console.print(table, "")
    for line in _remarks(result, out):
        console.print(line)
    if out:
        console.print(f"Model: {out / 'model'}\nRecipe: {out / 'recipe.yaml'}")
        if "adapter" in result["scores"]:
            console.print(_adapter_line(result, out))
        console.print(f"Report: {out / REPORT}")
        console.print("", *(f"    {line}" for line in loading_lines(result, out)), sep="\n")
    if out and not result.get("smoke") and (splits := scored_splits(result)):
        console.print(f"\nDid the merge work? {splits[0].verdict()[1]} {splits[0].figures()}")


def _adapter_line(result: Result, out: StoragePath) -> str:
    line, splits = f"Adapter: {out / 'model' / 'adapter'}", scored_splits(result)
    if splits and (gain := splits[0].gain("adapter")) and gain.tone == "good":
        return f"{line}. The model is {gain.against('it')}, so try a higher `export.lora`."
    return line


def loading_lines(result: Result, out: StoragePath) -> list[str]:
    """Return the Python that loads a run's model."""
    folder, first = str(out / "model"), []
    if not isinstance(out, Path):
        folder, first = "model", [f"# Copy {folder!r} to ./model first."]
    if result["heads"]:
        call = f"raymerge.load_classifier({folder!r}, {result['heads'][0]!r})"
        return [*first, "import raymerge", f"model = {call}"]
    if result.get("embeds"):
        loading = "from sentence_transformers import SentenceTransformer"
        return [*first, loading, f"model = SentenceTransformer({folder!r})"]
    family = family_named(result["family"])
    loader = family.loader if family.takes_rows else result["architecture"]
    call = f"{loader}.from_pretrained({folder!r})"
    return [*first, f"from transformers import {loader}", f"model = {call}"]


def _remarks(result: Result, out: StoragePath | None) -> Iterator[str]:
    if sampled := sampled_models(result):
        yield sampled
    if summary := result.get("search"):
        if isinstance(summary["winner"], int):
            yield f"Trial {summary['winner']} won, of {summary['trials']}."
        elif summary["winner"] == "earlier":
            yield "The model of an earlier start scores best on validation rows, so it stays."
        elif summary["trials"]:
            yield f"No trial beat the {summary['winner']} on validation rows, so it is the result."
        if summary["at_bounds"]:
            keys = sorted({f"`search.{name.partition('.')[0]}`" for name in summary["at_bounds"]})
            yield (
                f"At the edge of their ranges: {', '.join(summary['at_bounds'])}. "
                f"A wider {' or '.join(keys)}, with another --out, may do better."
            )
        if out and len(summary["front"]) > 1:
            yield f"Recipes for {len(summary['front'])} trade-offs: {out / 'front'}"
        if unheard := tasks_without(result, "validation"):
            yield f"With no validation rows, these had no say in the choice: {', '.join(unheard)}."
    if polish := result.get("polish"):
        verdict = "kept" if polish["kept"] else "dropped: it didn't help on validation rows"
        steps = "1 step" if polish["steps"] == 1 else f"{polish['steps']} steps"
        if polish["steps"] == 0:
            yield "The polish was dropped: no step came nearer to the experts on held-out rows."
        else:
            yield f"The polish, {steps} of training, was {verdict}."
    if posterior := result.get("posterior"):
        for split in filter(posterior.get, SPLITS):
            single, drawn = posterior[split]["merged"], posterior[split]["draws"]
            yield (
                f"Calibration error on {split} rows: {single['calibration_error']:.4f}, and "
                f"{drawn['calibration_error']:.4f} over {posterior['samples']} posterior draws."
            )
    if standing_in := result.get("agreement"):
        yield f"Agreement with a teacher on held-out rows, not accuracy: {', '.join(standing_in)}."
    if note := provided_rows(result):
        yield f"{note} They are in {out / 'rows'}." if out and "search" in result else note
    if objective := result.get("objective"):
        if not objective["labels"]:
            yield "Validation scores are agreement with the experts, not accuracy."
        if broken := objective["broken_floors"]:
            yield f"Below their floors on validation rows: {', '.join(broken)}."
    for task, models in result.get("replies", {}).get("endings", {}).items():
        counts = {model: x["cut"] + x["loop"] for model, x in models.items() if model in _COUNTED}
        if any(counts.values()):
            listed = ", ".join(f"{model} {count}" for model, count in counts.items())
            yield f"{task}: of {models['merged']['replies']} replies, cut off or looping: {listed}."
    for cut in result.get("budget_cuts", ()):
        yield f"Cut by the budget: {cut}"
    if hours := result.get("gpu_hours"):
        yield f"GPU-hours: {hours:.2f}"

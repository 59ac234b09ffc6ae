"""`raymerge init`: a commented job, from the checkpoints' configs. It fetches no weights."""

import math
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from raymerge.cli.mergekit import Draft, named
from raymerge.config.job import MEAN_BASE, ExpertSource
from raymerge.config.job_file import load_job
from raymerge.config.schema import job_schema
from raymerge.config.values import Source, beside_job
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint, text_config
from raymerge.models.checkpoints.expert_mean import whole_model
from raymerge.models.checkpoints.finder import Finder
from raymerge.models.checkpoints.runs import as_pattern, checkpoints_matching, is_pattern
from raymerge.models.checkpoints.stated_base import BaseFinder, datasets_in_card
from raymerge.models.families import family_of
from raymerge.models.heads.sentence_modules import is_embedder
from raymerge.models.heads.task_heads import has_head, has_scorable_head
from raymerge.report.progress import silence_libraries
from raymerge.storage.files import write_text
from raymerge.storage.paths import write_bytes
from raymerge.storage.remote.bucket import StoragePath, is_uri
from raymerge.storage.remote.downloads import download
from raymerge.tasks.kinds import default_kind, kind_named

SCHEMA_FILE = "raymerge.schema.json"
_DATASETS_SHOWN = 3
_JOB_FILE = "job.yaml"
_OPTIONS = """\
# pool: logs.jsonl          # unlabelled rows of all tasks together, which are sorted for you
# budget: 30m               # for the whole run
# objective: {floor: 0.95}  # each task keeps 95% of its expert's score
# trackers: [tensorboard]   # or wandb, mlflow"""


def draft_of(given: list[str], no_base: bool) -> Draft | None:
    """Read `init`'s names, of which the first is the base, or return None if there are too few."""
    names = []
    for _, siblings in groupby(given, key=lambda name: Path(name).parent):
        group = list(siblings)
        # A shell lists a pattern's matches by their spelling, and the first of them is no base.
        names += [pattern] if (pattern := as_pattern(group)) else group
    patterns = [name for name in names if is_pattern(name, Path.cwd())]
    base = None if no_base or names[0] in patterns else Source(checkpoint=names.pop(0))
    if not names:
        return None
    method = {"name": "average"} if names == patterns and len(names) == 1 else None
    return Draft(base, named([ExpertSource(checkpoint=name) for name in names]), method)


def job_in_folder(names: list[str], out: StoragePath, trusted: bool) -> Path:
    """Return the job in a run's folder, having written it if it isn't there, as `init` would."""
    if Path(names[0]).is_file():
        raise RaymergeError(
            f"{names[0]} is a file, and {names[1]} follows it. Give a job alone, or a base and its "
            "experts. Each override takes a --set of its own."
        )
    if not all(names) or (draft := draft_of(names, False)) is None:
        raise RaymergeError("give a job, or a base and its experts.")
    if isinstance(out, Path) and out.is_file():
        raise RaymergeError(f"{out} is a file. Give a folder as --out.")
    place = out / _JOB_FILE
    with tempfile.TemporaryDirectory() as folder:
        # From a folder of its own, every path is written in full.
        write_first_job(draft, fresh := Path(folder, _JOB_FILE), trusted)
        if not place.exists():
            for name in (SCHEMA_FILE, _JOB_FILE):
                write_bytes(out / name, Path(folder, name).read_bytes())
            print(*draft.notices, f"The job is {place}.", sep="\n", file=sys.stderr)
        path = place if isinstance(place, Path) else download(place)
        if _checkpoints(path) != _checkpoints(fresh):
            raise RaymergeError(f"{place} is the job of other models. Choose another --out.")
    return path


def _checkpoints(path: Path) -> list[str | None]:
    job = load_job(path).job
    return [
        job.base.checkpoint if job.base else None,
        *sorted(x.checkpoint for x in job.experts.values()),
    ]


def write_first_job(draft: Draft, path: Path, trusted: bool) -> bool:
    """Write the job, and return whether it has any task.

    Names are read from the working folder, and written as seen from the job's.
    """
    silence_libraries()
    finder = Finder(Path.cwd(), trusted, with_weights=False)
    # A pattern's latest checkpoint stands for it.
    latest = {name: _latest(source) for name, source in draft.experts.items()}
    if draft.base:
        base, is_mean = finder.find(draft.base.checkpoint, draft.base.revision), False
    else:
        base, is_mean = _unnamed_base(list(latest.values()), finder, draft.notices)
    depth = getattr(text_config(base.config), "num_hidden_layers", None)
    if draft.depth not in (None, depth):
        raise RaymergeError(f"slices: it has {draft.depth} of {depth} layers. Merge them all.")
    experts: dict[str, tuple[ExpertSource, Checkpoint]] = {}
    for name, source in draft.experts.items():
        onto = finder.find(x.checkpoint, x.revision, base) if (x := source.onto) else None
        expert = finder.find(latest[name].checkpoint, source.revision, base, onto)
        if (expert == base and draft.base) or expert in (other for _, other in experts.values()):
            raise RaymergeError(f"{expert} is given twice. Name the base, then each expert once.")
        # A fine-tune of a multimodal model's text may have been saved without the rest.
        theirs, ours = (text_config(each.config).model_type for each in (expert, base))
        if not theirs.startswith(ours):
            fix = "Name the model that it was tuned from first" if draft.base else "Leave one out"
            raise RaymergeError(
                f"{expert} is a {expert.config.model_type} model, and "
                f"{'the base' if draft.base else base} is a {base.config.model_type}. {fix}."
            )
        experts[name] = source, expert
    folder = path.resolve().parent

    def written(source: Source, found: Checkpoint) -> str:
        name = source.checkpoint
        if not found.hub_name and not is_uri(name):
            place = beside_job(name, Path.cwd()) if is_pattern(name, Path.cwd()) else found.folder
            is_inside = place.is_relative_to(folder)
            name = f"./{place.relative_to(folder).as_posix()}" if is_inside else str(place)
        keys: dict[str, Any] = {"revision": source.revision} if source.revision else {}
        if (onto := getattr(source, "onto", None)) and isinstance(found, Adapter):
            keys["onto"] = yaml.safe_load(written(onto, found.base))
        return _yaml({"checkpoint": name, **keys} if keys else name)

    lines = [f"# yaml-language-server: $schema={SCHEMA_FILE}"]
    lines += [_comment(notice) for notice in draft.notices]
    source_of_base = draft.base or Source(checkpoint=str(base))
    lines += ["", f"base: {MEAN_BASE if is_mean else written(source_of_base, base)}"]
    if chosen := draft.tokenizer:
        found = finder.find(chosen.checkpoint, chosen.revision, base)
        # Of a model from elsewhere, only the config is here.
        if found != base or found.has_tokenizer() or found.hub_name or is_uri(chosen.checkpoint):
            lines.append(f"tokenizer: {written(chosen, found)}")
    lines += ["trust_remote_code: true"] * trusted + ["", "experts:"]
    kinds = {name: kind for name, (_, expert) in experts.items() if (kind := _kind(base, expert))}
    for name, (source, expert) in experts.items():
        if name in kinds or not kinds or source.onto:
            lines.append(f"  {_yaml(name)}: {written(source, expert)}")
            continue
        lines += [
            f"  {_yaml(name)}:",
            f"    checkpoint: {written(Source(checkpoint=source.checkpoint), expert)}",
        ]
        lines += [f"    revision: {_yaml(source.revision)}"] * bool(source.revision)
        lines.append("    # No task can score its head. For a search, give it rows with no labels:")
        lines.append(f"    # calibration: {_yaml(f'data/{name}.jsonl')}")
    if kinds:
        checkpoints = {name: expert for name, (_, expert) in experts.items()}
        lines += ["", *_tasks(kinds, checkpoints, base)]
    lines.append("")
    if draft.method:
        lines.append("# Remove this for the default method, which needs the data above.")
        lines.append(f"method: {_yaml(draft.method)}")
    if draft.dtype:
        lines.append(f"export: {_yaml({'dtype': draft.dtype})}")
    write_text(folder / SCHEMA_FILE, job_schema())
    write_text(path, "\n".join([*lines, _OPTIONS, ""]))
    return bool(kinds)


def _latest(source: ExpertSource) -> ExpertSource:
    if not is_pattern(source.checkpoint, Path.cwd()):
        return source
    *_, last = checkpoints_matching(source.checkpoint, source.revision, Path.cwd()).values()
    return source.model_copy(update={"checkpoint": last})


def _unnamed_base(
    sources: list[ExpertSource], finder: Finder, notices: list[str]
) -> tuple[Checkpoint, bool]:
    """Return the base that the experts name, or one of them and that their mean is to stand in."""
    bases = BaseFinder(finder)
    base, reason = bases.stated_by(sources)
    if base:
        notices.append(f"The base is {base}, since {reason}.")
        return base, False
    experts = [bases.placed_expert(source) for source in sources]
    notices.append(f"The experts' mean stands in for the base, since {reason}.")
    return whole_model(experts[0]), True


def _tasks(
    kinds: dict[str, str], experts: dict[str, Checkpoint], base: Checkpoint
) -> Iterator[str]:
    yield "# A task needs no data, but every row helps. `calibration` takes a few, with no labels."
    yield "# For real scores, give it a labelled `data` file that its expert wasn't trained on."
    yield "tasks:"
    for name, kind in kinds.items():
        yield from (f"  - name: {_yaml(name)}", f"    expert: {_yaml(name)}", f"    kind: {kind}")
        yield from (f"    {line}" for line in kind_named(kind).first_keys(experts[name], base))
        yield f"    # data: {_yaml(f'data/{name}.jsonl')}   # {kind_named(kind).columns_hint}"
        for dataset in datasets_in_card(experts[name])[:_DATASETS_SHOWN]:
            source = _yaml({"dataset": dataset, "split": "train"})
            yield f"    {_comment(f'calibration: {source}   # named in its model card')}"
        yield from (f"    {_comment(hint)}" for hint in kind_named(kind).key_hints(experts[name]))


def _kind(base: Checkpoint, expert: Checkpoint) -> str | None:
    """Name the kind of the expert's task, or None if no task can score its head."""
    family = family_of(base, generates=False)
    if family.is_zero_shot or (family.takes_rows and has_scorable_head(expert)):
        return default_kind(family, expert)
    if is_embedder(expert) and not has_head(expert):
        return "sentence-similarity"
    family = family_of(base, generates=True)
    return default_kind(family, expert) if expert.generates and family.takes_rows else None


def _yaml(value: Any) -> str:
    """Write a value as one line of YAML, with quotes where it needs them."""
    listed = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf
    )
    return listed.strip()[1:-1]


def _comment(text: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in text)

"""`raymerge init`: a commented job, from the checkpoints' configs. It fetches no weights."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from raymerge.cli.mergekit import Draft
from raymerge.config.job import ExpertSource
from raymerge.config.schema import job_schema
from raymerge.config.values import Source
from raymerge.errors import RaymergeError
from raymerge.models.adapter import Adapter
from raymerge.models.checkpoint import Checkpoint, text_config
from raymerge.models.families import family_of
from raymerge.models.finder import Finder
from raymerge.models.heads import has_head, has_scorable_head
from raymerge.models.sentence_modules import is_embedder
from raymerge.report.progress import silence_libraries
from raymerge.storage.bucket import is_uri
from raymerge.storage.files import write_text
from raymerge.tasks.kinds import default_kind, kind_named

SCHEMA_FILE = "raymerge.schema.json"
_OPTIONS = """\
# budget: 30m               # for the whole run
# objective: {floor: 0.95}  # each task keeps 95% of its expert's score
# trackers: [tensorboard]   # or wandb, mlflow"""


def write_first_job(draft: Draft, path: Path, trusted: bool) -> bool:
    """Write the job, and return whether it has any task.

    Names are read from the working folder, and written as seen from the job's.
    """
    silence_libraries()
    finder = Finder(Path.cwd(), trusted, with_weights=False)
    base = finder.find(draft.base.checkpoint, draft.base.revision)
    depth = getattr(text_config(base.config), "num_hidden_layers", None)
    if draft.depth not in (None, depth):
        raise RaymergeError(f"slices: it has {draft.depth} of {depth} layers. Merge them all.")
    experts: dict[str, tuple[ExpertSource, Checkpoint]] = {}
    for name, source in draft.experts.items():
        onto = finder.find(x.checkpoint, x.revision, base) if (x := source.onto) else None
        expert = finder.find(source.checkpoint, source.revision, base, onto)
        if expert == base or expert in (other for _, other in experts.values()):
            raise RaymergeError(f"{expert} is given twice. Name the base, then each expert once.")
        if not expert.config.model_type.startswith(base.config.model_type):
            raise RaymergeError(
                f"{expert} is a {expert.config.model_type} model, and the base is a "
                f"{base.config.model_type}. Name the model that it was tuned from first."
            )
        experts[name] = source, expert
    folder = path.resolve().parent

    def written(source: Source, found: Checkpoint) -> str:
        name = source.checkpoint
        if not found.hub_name and not is_uri(name):
            is_inside = found.folder.is_relative_to(folder)
            name = f"./{found.folder.relative_to(folder).as_posix()}" if is_inside else str(found)
        keys: dict[str, Any] = {"revision": source.revision} if source.revision else {}
        if (onto := getattr(source, "onto", None)) and isinstance(found, Adapter):
            keys["onto"] = yaml.safe_load(written(onto, found.base))
        return _yaml({"checkpoint": name, **keys} if keys else name)

    lines = [f"# yaml-language-server: $schema={SCHEMA_FILE}"]
    lines += [_comment(notice) for notice in draft.notices]
    lines += ["", f"base: {written(draft.base, base)}"]
    if named := draft.tokenizer:
        found = finder.find(named.checkpoint, named.revision, base)
        # Of a model from elsewhere, only the config is here.
        if found != base or found.has_tokenizer() or found.hub_name or is_uri(named.checkpoint):
            lines.append(f"tokenizer: {written(named, found)}")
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
        lines += ["", *_tasks(kinds, {name: expert for name, (_, expert) in experts.items()})]
    lines.append("")
    if draft.method:
        lines.append("# Remove this for the default method, which needs the data above.")
        lines.append(f"method: {_yaml(draft.method)}")
    if draft.dtype:
        lines.append(f"export: {_yaml({'dtype': draft.dtype})}")
    write_text(folder / SCHEMA_FILE, job_schema())
    write_text(path, "\n".join([*lines, _OPTIONS, ""]))
    return bool(kinds)


def _tasks(kinds: dict[str, str], experts: dict[str, Checkpoint]) -> Iterator[str]:
    yield "# Give each task a `data` file that its expert wasn't trained on."
    yield "# It is split for you. Or name `calibration`, `validation` and `test` files."
    yield "tasks:"
    for name, kind in kinds.items():
        yield from (f"  - name: {_yaml(name)}", f"    expert: {_yaml(name)}", f"    kind: {kind}")
        yield f"    # data: {_yaml(f'data/{name}.jsonl')}   # {kind_named(kind).columns_hint}"
        yield from (f"    {_comment(hint)}" for hint in kind_named(kind).key_hints(experts[name]))


def _kind(base: Checkpoint, expert: Checkpoint) -> str | None:
    """Name the kind of the expert's task, or None if no task can score its head."""
    family = family_of(base, generates=False)
    if family.is_zero_shot or has_scorable_head(expert):
        return default_kind(family, expert)
    if is_embedder(expert) and not has_head(expert):
        return "sentence-similarity"
    return default_kind(family_of(base, generates=True), expert) if expert.generates else None


def _yaml(value: Any) -> str:
    """Write a value as one line of YAML, with quotes where it needs them."""
    listed = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf
    )
    return listed.strip()[1:-1]


def _comment(text: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in text)

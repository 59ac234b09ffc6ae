"""Reading a job from YAML, and pointing at the place in it that is wrong."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from raymerge.config.anchor import is_plain_method
from raymerge.config.job import Job
from raymerge.config.method import options_of
from raymerge.config.migration import migrated
from raymerge.config.solvers import SOLVERS
from raymerge.config.tasks import USES
from raymerge.config.values import HubData, Section, TextData
from raymerge.config.yaml_file import read_yaml
from raymerge.errors import RaymergeError, choices_hint

JobSource = str | os.PathLike[str] | Mapping[str, Any]
#: The keys and indices that lead to a value in a job.
KeyPath = tuple[str | int, ...]
#: The key that a section's shorthand stands for, where it isn't `checkpoint`.
_SHORTHAND_KEYS = {
    **dict.fromkeys(("method", "anchor", "objective", "scorer"), "name"),
    **dict.fromkeys((*USES, "data", "file", "pool"), "path"),
    "lm_eval": "task",
}


@dataclass(frozen=True)
class JobFile:
    """A valid job, with what is needed to say where each of its keys came from."""

    job: Job
    folder: Path
    origin: "_Origin"
    #: What it was loaded from.
    source: JobSource
    overrides: Mapping[str, Any]
    #: Where the file has each expert and task, if patterns have been spelt out since.
    written: Mapping[KeyPath, KeyPath] = field(default_factory=dict)

    def with_keys(self, keys: Mapping[str, Any]) -> "JobFile":
        """Load the job again, with these overrides after its own."""
        earlier = {key: value for key, value in self.overrides.items() if key not in keys}
        return load_job(self.source, {**earlier, **keys})

    def error(self, place: KeyPath, message: str) -> RaymergeError:
        return RaymergeError(f"{self.origin.describe(self.as_written(place))}: {message}")

    def as_written(self, place: KeyPath) -> KeyPath:
        """Return the key that the job has for this place: `data` for any of its parts."""
        match place:
            case ("tasks", int(index), str(use)) if use in USES:
                task = self.job.tasks[index]
                is_part = task.data and use not in task.model_fields_set and getattr(task, use)
                place = ("tasks", index, "data") if is_part else place
        return *self.written.get(place[:2], place[:2]), *place[2:]

    @contextmanager
    def blaming(self, *place: str | int) -> Iterator[None]:
        """Put this place in front of any error from the block."""
        try:
            yield
        except RaymergeError as error:
            raise self.error(place, str(error)) from None


@dataclass(frozen=True)
class _Origin:
    name: str
    root: yaml.Node | None
    overridden: tuple[str, ...]

    def describe(self, place: KeyPath) -> str:
        key = ".".join(map(str, place))
        if any(f"{key}.".startswith(f"{override}.") for override in self.overridden):
            return f"{self.name}: {key} (overridden)"
        node, line = self.root, None
        for part in place:
            if isinstance(node, yaml.MappingNode):
                found = [pair for pair in node.value if pair[0].value == part]
            elif isinstance(node, yaml.SequenceNode):
                found = [(item, item) for index, item in enumerate(node.value) if index == part]
            else:
                found = []
            if not found:
                break
            line, node = found[0][0].start_mark.line + 1, found[0][1]
        return ": ".join(filter(None, [f"{self.name}:{line}" if line else self.name, key]))


def load_job(source: JobSource, overrides: Mapping[str, Any] | None = None) -> JobFile:
    if isinstance(source, Mapping):
        name, folder, root, content = "job", Path.cwd(), None, copy.deepcopy(dict(source))
    else:
        path = Path(source).expanduser()
        name, folder = str(path), path.absolute().parent
        root, content = read_yaml(path)
        if not isinstance(content, dict):
            raise RaymergeError(
                f"{path}: a job is a YAML mapping. Start with `base:` and `tasks:`."
            )
        if "merge_method" in content:
            raise RaymergeError(f"{path} is mergekit's. Import it: raymerge init --mergekit FILE.")
    own_keys = set(content)
    overridden = [_override(content, key, value) for key, value in (overrides or {}).items()]
    origin = _Origin(name, root, tuple(overridden))
    try:
        job = Job.model_validate(content, context={"folder": folder})
    except ValidationError as invalid:
        lines = dict.fromkeys(_explain(problem, origin, content) for problem in invalid.errors())
        raise RaymergeError("\n".join(lines)) from None
    return JobFile(migrated(job, own_keys), folder, origin, source, copy.deepcopy(overrides or {}))


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    """Read `--set key=value` flags. Each value is YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise RaymergeError(f"--set {assignment}: write key=value, such as search.trials=50.")
        try:
            overrides[key.strip()] = yaml.safe_load(value)
        except (yaml.YAMLError, ValueError):
            raise RaymergeError(f"--set {assignment}: the value isn't YAML. Quote it.") from None
    return overrides


def _override(content: dict[str, Any], key: str, value: Any) -> str:
    """Set a dotted key, and return it with tasks by index. A task may be given by name."""
    parts = key.split(".")
    holder: Any = content
    for depth, part in enumerate(parts):
        step: Any = part
        if isinstance(holder, list):
            names = [str(item.get("name")) if isinstance(item, dict) else "" for item in holder]
            if part in names:
                step = names.index(part)
            elif part.isdecimal() and int(part) < len(holder):
                step = int(part)
            else:
                raise RaymergeError(f"--set {key}: no entry '{part}'. Give a name or an index.")
            parts[depth] = str(step)
        if depth == len(parts) - 1:
            # A copy, or a later key would write into the caller's own mapping.
            holder[step] = copy.deepcopy(value)
            break
        child = holder[step] if isinstance(holder, list) else holder.get(step)
        if isinstance(child, str):
            child = {_SHORTHAND_KEYS.get(part, "checkpoint"): child}
        elif child is None or (part in ("polish", "posterior") and isinstance(child, bool)):
            child = {}
        elif not isinstance(child, dict | list):
            raise RaymergeError(f"--set {key}: '{part}' holds one value. Set it as a whole.")
        # A copy, since YAML aliases let several keys share one mapping.
        holder[step] = copy.copy(child)
        holder = holder[step]
    return ".".join(parts)


def _explain(problem: Mapping[str, Any], origin: _Origin, content: Mapping[str, Any]) -> str:
    place: KeyPath = problem["loc"]
    if place[:2] in (("method", "ridge"), ("method", "scale"), ("method", "reach")):
        place = place[:2]
    match problem["type"]:
        case "extra_forbidden":
            message = f"unknown key. {choices_hint(str(place[-1]), _keys_at(place[:-1]))}"
        case "missing":
            message = "this is required. Add it."
        case "value_error":
            message = str(problem["ctx"]["error"]).rstrip(".")
            message += "" if message.endswith("?") else "."
        case "model_type" | "dict_type":
            message = "this should be a mapping of keys to values."
        case _:
            given = problem["input"]
            shown = f", not {given!r:.60}" if isinstance(given, str | int | float) else ""
            message = f"{problem['msg'].replace('Input', 'this', 1)}{shown}."
    method = content.get("method")
    is_plain = isinstance(method, dict) and is_plain_method(method.get("name"))
    if is_plain and place[:2] == ("method", "anchor"):
        # A plain merge's options are read as its anchor's.
        place = ("method", *place[2:])
    return f"{origin.describe(place)}: {message}"


def _keys_at(place: KeyPath) -> list[str]:
    if place and place[-1] in ("calibration", "validation", "test", "file", "data", "pool"):
        return [*HubData.model_fields, *TextData.model_fields]
    if place == ("method",):
        return list({key: None for name in SOLVERS for key in options_of(name).model_fields})
    section: type[Section] = Job
    for part in place:
        if known := section.model_fields.get(str(part)):
            for inner in (known.annotation, *get_args(known.annotation)):
                if isinstance(inner, type) and issubclass(inner, Section):
                    section = inner
    return list(section.model_fields)

"""The job's JSON Schema. It admits the shorthands, which pydantic's own leaves out."""

import json
from typing import Any

from raymerge.config.anchor import METHOD_OPTIONS, installed_methods
from raymerge.config.job import Job, Trackers
from raymerge.config.method import options_of
from raymerge.config.solvers import SOLVERS

Schema = dict[str, Any]
_TEXT, _COUNT, _FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
_NOTHING = {"type": "null"}


def job_schema() -> str:
    schema = Job.model_json_schema()
    sections: dict[str, Schema] = schema["$defs"]
    _name_the_methods(sections)
    sections["ObjectiveSpec"]["properties"]["name"]["enum"] += ["label-free", "normalized"]
    sections["TaskSpec"] |= {
        "required": ["name"],
        "anyOf": [{"required": ["kind"]}, {"required": ["lm_eval"]}],
    }
    for options in sections["Trackers"]["properties"].values():
        options["anyOf"].append(_FLAG)
    shorthands = _shorthands(sections)
    for section in (schema, *sections.values()):
        _admit_empty_keys(section)
    for name, forms in shorthands.items():
        sections[name] = {"anyOf": [sections[name], *forms]}
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "raymerge job"}
    return json.dumps(head | schema | head, indent=1) + "\n"


def _name_the_methods(sections: dict[str, Schema]) -> None:
    anchor, method = (sections[name]["properties"] for name in ("Anchor", "Method"))
    for name in SOLVERS:
        method |= options_of(name).model_json_schema()["properties"]
    del anchor["own"], sections["Method"]["required"]
    anchor["name"] = {"enum": [*METHOD_OPTIONS, *installed_methods()]}
    method["name"] = {"enum": SOLVERS}
    if installed := list(installed_methods()):
        # Only its function knows its options.
        plug_in = {
            "type": "object",
            "properties": {"name": {"enum": installed}},
            "required": ["name"],
        }
        sections["Anchor"] = {"anyOf": [sections["Anchor"], plug_in]}


def _shorthands(sections: dict[str, Schema]) -> dict[str, list[Schema]]:
    def name_of(section: str) -> Schema:
        return {"enum": sections[section]["properties"]["name"]["enum"]}

    tracker = {"enum": list(Trackers.model_fields)}
    return {
        **{name: [_TEXT] for name in ("Source", "ExpertSource", "Judge", "LmEval")},
        **{name: [name_of(name)] for name in ("ObjectiveSpec", "ScorerSpec")},
        "Anchor": [{"enum": [*METHOD_OPTIONS, *installed_methods()]}],
        "Method": [name_of("Method"), {"$ref": "#/$defs/Anchor"}],
        "Shots": [_COUNT],
        "Polish": [_FLAG],
        "Posterior": [_FLAG, _COUNT],
        "Trackers": [tracker, {"type": "array", "items": tracker}],
    }


def _admit_empty_keys(section: Schema) -> None:
    keys = section.get("properties", {})
    for name, definition in keys.items():
        definition.pop("title", None)
        # One of these is the spelt-out form of a shorthand, which no job holds.
        default = definition.pop("default", None)
        if name not in section.get("required", ()) and _NOTHING not in definition.get("anyOf", ()):
            keys[name] = {"anyOf": [definition, _NOTHING]}
        if isinstance(default, str | int | float):
            keys[name]["default"] = default

"""The export's config, tokenizer and code, which are the sources' own files with few edits.

Saving them through transformers would respell them for its own version alone.
"""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer, text_config
from raymerge.models.export.end_tokens import end_tokens
from raymerge.models.layout.layers import Layout
from raymerge.storage.text import read_text

_TOKENIZER_FILES = (
    "tokenizer*.json", "tokenizer.model*", "*piece*.model", "*.spm", "*.tiktoken", "tekken.json",
    "vocab.*", "merges.txt", "bpe.codes", "added_tokens.json", "special_tokens_map.json",
    "chat_template.j*", "additional_chat_templates/*.jinja", "normalizer.json",
)  # fmt: skip
_OTHER_VOCABULARIES = ("tokenizer.model", "spiece.model", "tekken.json")
_PROCESSOR_FILES = ("*preprocessor_config.json", "processor_config.json")
# Paths on the machine that saved it, and a quantiser that the weights no longer have.
_DROPPED = (
    "_name_or_path", "name_or_path", "quantization_config", "tokenizer_file", "vocab_file",
    "compression_config", "merges_file", "special_tokens_map_file", "cache_dir",
)  # fmt: skip


def write_config(folder: Path, base: Checkpoint, layout: Layout, source: Checkpoint | None) -> None:
    config = edited_config(base, base, layout)
    config["architectures"] = [layout.family.exported_architecture(layout.architecture)]
    if source and source != base and layout.generates and (source.files / "config.json").is_file():
        # Converters such as llama.cpp's read the end token here.
        end = getattr(text_config(source.config), "eos_token_id", None)
        (config.get("text_config") or config).update({} if end is None else {"eos_token_id": end})
    write_json(folder / "config.json", config)
    copy_code(folder, base, config)
    if layout.generates:
        _write_generation_config(folder, base, source)
    elif not layout.family.takes_rows:
        _copy(folder, base, ["generation_config.json"])


def edited_config(checkpoint: Checkpoint, base: Checkpoint, layout: Layout) -> dict[str, Any]:
    """Return a checkpoint's raw config, updated with the merged model's dtype and settings."""
    config = read_json(checkpoint.files / "config.json")
    text = config.get("text_config") or config
    config.setdefault("torch_dtype" if "dtype" not in config else "dtype")
    for part in (config, *(x for x in config.values() if isinstance(x, dict))):
        for key in part.keys() & {"dtype", "torch_dtype"}:
            part[key] = str(layout.dtype).removeprefix("torch.")
    for part in (config, text) if layout.unties else ():
        part["tie_word_embeddings"] = False
    text.update(base.edits.settings)
    if rope := base.edits.settings.get("rope_parameters"):
        text |= _as_version_4_spells(rope)
    return config


def write_tokenizer(folder: Path, source: Checkpoint, base: Checkpoint) -> None:
    _copy(folder, source, _TOKENIZER_FILES)
    # transformers 5 saves a tokenizer without these, which converters and some servers read.
    lacking = [
        x for x in _OTHER_VOCABULARIES if (base.files / x).is_file() and not (folder / x).exists()
    ]
    if lacking and _vocabulary(source) == _vocabulary(Checkpoint(base.folder, None, base.trusted)):
        _copy(folder, base, lacking)
    if not (added := source.edits.added_tokens):
        return
    # It has no place for the new tokens, and would be preferred to the files that have.
    (folder / "tekken.json").unlink(missing_ok=True)
    ids = load_tokenizer(source).convert_tokens_to_ids([token["content"] for token in added])
    by_id = dict(zip(ids, added, strict=True))
    if has_core := (path := folder / "tokenizer.json").is_file():
        core = read_json(path)
        core["added_tokens"] += [{"id": index, **token} for index, token in by_id.items()]
        write_json(path, core)
    settings = read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    if "added_tokens_decoder" in settings or not has_core:
        settings.setdefault("added_tokens_decoder", {}).update(by_id)
        write_json(path, settings)


def _vocabulary(checkpoint: Checkpoint) -> dict[str, int] | None:
    return load_tokenizer(checkpoint).get_vocab() if checkpoint.has_tokenizer() else None


def write_processor(folder: Path, source: Checkpoint) -> None:
    _copy(folder, source, _PROCESSOR_FILES)


def copy_code(folder: Path, source: Checkpoint, settings: Mapping[str, Any]) -> None:
    """Copy the Python files that `auto_map` names, and those that they import. None is run."""
    named = settings.get("auto_map") or {}
    for entry in named.values() if isinstance(named, dict) else [named]:
        for reference in filter(None, entry if isinstance(entry, list) else [entry]):
            if (file := source.files / f"{Path(reference.partition('.')[0]).name}.py").is_file():
                for each in [file, *map(Path, get_relative_import_files(file))]:
                    shutil.copyfile(each, folder / each.name)


def read_json(path: Path) -> dict[str, Any]:
    def kept(content: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in content.items() if key not in _DROPPED}

    # A tokenizer may have any of those words as a token.
    is_settings = path.name.endswith("config.json")
    return dict(json.loads(read_text(path), object_hook=kept if is_settings else None))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _copy(folder: Path, source: Checkpoint, patterns: Iterable[str]) -> None:
    for file in {file for pattern in patterns for file in source.files.glob(pattern)}:
        (target := folder / file.relative_to(source.files)).parent.mkdir(exist_ok=True)
        if file.name.endswith("config.json"):
            write_json(target, settings := read_json(file))
            copy_code(folder, source, settings)
        else:
            shutil.copyfile(file, target)


def _write_generation_config(folder: Path, base: Checkpoint, source: Checkpoint | None) -> None:
    files = (each.files / "generation_config.json" for each in (source or base, base))
    settings = next(map(read_json, filter(Path.is_file, files)), {})
    stated = settings.get("eos_token_id", getattr(base.config, "eos_token_id", None))
    ends = end_tokens(base, source, load_tokenizer(source)) if source else []
    if ends and set(ends) != set(stated if isinstance(stated, list) else [stated]):
        # With this mark, transformers would take the settings from config.json again.
        settings.pop("_from_model_config", None)
        settings["eos_token_id"] = ends
        for key in ("decoder_start_token_id", "pad_token_id", "bos_token_id"):
            if getattr(base.config, key, None) is not None:
                settings.setdefault(key, getattr(base.config, key))
    if settings:
        write_json(folder / "generation_config.json", settings)


def _as_version_4_spells(rope: Mapping[str, Any]) -> dict[str, Any]:
    if "rope_theta" in rope:
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        is_scaled = rope.get("rope_type", "default") != "default" or "mrope_section" in rope
        return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling if is_scaled else None}
    # Gemma 3 has settings for each kind of layer.
    local = {"rope_local_base_freq": rope.get("sliding_attention", {}).get("rope_theta")}
    return _as_version_4_spells(rope["full_attention"]) | local if "full_attention" in rope else {}

"""The tokens that end a generation. Both engines and the export use these, so that they agree."""

from typing import Any

from transformers import GenerationConfig

from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer, text_config
from raymerge.storage.store.artifacts import Store, digest


def end_tokens(base: Checkpoint, source: Checkpoint, tokenizer: Any) -> list[int]:
    """List the end tokens of the base, of the tokenizer's source, and of the experts."""
    own = {each for checkpoint in {base, source} for each in named_end_tokens(checkpoint)}
    return sorted({tokenizer.eos_token_id, *own, *source.edits.end_tokens} - {None})


def named_end_tokens(checkpoint: Checkpoint) -> set[int]:
    configs = checkpoint.config, text_config(checkpoint.config)
    named = [getattr(config, "eos_token_id", None) for config in configs]
    if (checkpoint.files / "generation_config.json").is_file():
        named.append(GenerationConfig.from_pretrained(checkpoint.files).eos_token_id)
    ids = {each for item in named for each in (item if isinstance(item, list) else [item])}
    return {each for each in ids if each is not None}


def decoding_fingerprint(store: Store, base: Checkpoint, tokenizer: Checkpoint) -> str:
    """Hash what turns a generator's tokens into text: its tokenizer and its end tokens."""
    ends = end_tokens(base, tokenizer, load_tokenizer(tokenizer))
    return digest(store.tokenizer_fingerprint(tokenizer), ends)

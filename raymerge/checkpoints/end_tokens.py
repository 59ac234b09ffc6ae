"""The tokens that end a generation. Both engines and the export use these, so that they agree."""

from typing import Any

from transformers import GenerationConfig

from raymerge.checkpoints.reading import Checkpoint


def end_tokens(base: Checkpoint, source: Checkpoint, tokenizer: Any) -> list[int]:
    """The base's, and those of the tokenizer's source, whose chat template may add its own."""
    named = [tokenizer.eos_token_id]
    for checkpoint in {base, source}:
        named.append(getattr(checkpoint.config, "eos_token_id", None))
        if (checkpoint.files / "generation_config.json").is_file():
            named.append(GenerationConfig.from_pretrained(checkpoint.files).eos_token_id)
    ids = {each for item in named for each in (item if isinstance(item, list) else [item])}
    return sorted(each for each in ids if each is not None)

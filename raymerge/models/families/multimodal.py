"""A language model with a vision tower, such as Gemma 3. Only text calibrates it."""

from typing import Any

from transformers import AutoModelForImageTextToText

from raymerge.models.families.family import ModelFamily


class Multimodal(ModelFamily):
    generates = True
    runs_on_vllm = True
    loader = "AutoModelForImageTextToText"

    def matches(self, config: Any) -> bool:
        is_nested = getattr(config, "text_config", None) is not None
        return is_nested and type(config) in AutoModelForImageTextToText._model_mapping

    def measured_part(self, model: Any) -> Any:
        return model.get_decoder()

    def text_prefixes(self, model: Any) -> dict[str, str]:
        names = {module: name for name, module in model.named_modules()}
        table, head = (
            names[x] for x in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        return {"model.": f"{table.rpartition('.')[0]}.", "lm_head.": f"{head}."}


FAMILY = Multimodal()

"""The kinds of model that can be merged, and the transformers class that runs each."""

import copy
from typing import Any, Literal

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError

Family = Literal["encoder", "vision", "clip", "decoder", "seq2seq"]


def family_of(base: Checkpoint, generates: bool) -> Family:
    config = base.config
    if generates:
        return "seq2seq" if config.is_encoder_decoder else "decoder"
    if config.model_type == "clip":
        return "clip"
    return "vision" if hasattr(config, "patch_size") else "encoder"


def skeleton(base: Checkpoint, family: Family, unties: bool = False) -> Any:
    """The model's modules, with no weights."""
    model_class, config = _class_and_config(base, family)
    with torch.device("meta"):
        if family == "clip":
            return model_class(config)
        model = model_class.from_config(config, trust_remote_code=base.trusted)
    return _untied(model) if unties else model


def load_model(base: Checkpoint, family: Family, dtype: torch.dtype, unties: bool) -> Any:
    model_class, config = _class_and_config(base, family)
    model = model_class.from_pretrained(
        base.files, config=config, dtype=dtype, trust_remote_code=base.trusted
    )
    model.config.use_cache = False
    return (_untied(model) if unties else model).requires_grad_(False)


def parameters_of(generator: Checkpoint) -> int:
    """From its config, whatever its architecture."""
    return int(skeleton(generator, family_of(generator, True)).num_parameters())


def _class_and_config(base: Checkpoint, family: Family) -> tuple[Any, Any]:
    config = copy.deepcopy(base.merged_config)
    if family == "clip":
        from transformers import CLIPVisionModelWithProjection

        config.projection_dim = base.config.projection_dim
        return CLIPVisionModelWithProjection, config
    classes = {"decoder": AutoModelForCausalLM, "seq2seq": AutoModelForSeq2SeqLM}
    auto_class: Any = classes.get(family, AutoModel)
    is_own = base.trusted and auto_class.__name__ in getattr(config, "auto_map", {})
    is_known = is_own or type(config) in auto_class._model_mapping
    if not is_known or config.is_encoder_decoder != (family == "seq2seq"):
        raise RaymergeError(
            f"{base} is a {config.model_type} model. Use an encoder or a decoder for "
            "classification, or a language model for generation."
        )
    return auto_class, config


def _untied(model: Any) -> Any:
    # Not by the config, where T5's setting would untie its encoder's embeddings too.
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return model

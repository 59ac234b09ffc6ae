"""Collecting `Σ x xᵀ` over the inputs of every linear layer."""

from collections.abc import Sequence
from functools import partial

import torch

from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError
from raymerge.tasks.example import Tokens
from raymerge.tasks.task import length_batches, pad


@torch.inference_mode()
def collect_grams(
    expert: Checkpoint,
    layout: Layout,
    rows: Sequence[Tokens],
    device: torch.device,
    token_budget: int = 1024,
) -> dict[str, torch.Tensor]:
    """Run `expert` on `rows`, and return a float32 Gram for each matrix source."""
    # Stored statistics mustn't depend on whether this CPU happens to have bfloat16.
    dtype = layout.dtype if device.type == "cuda" else torch.float32
    model = layout.model_class.from_pretrained(expert.folder, dtype=dtype).to(device)
    grams: dict[str, torch.Tensor] = {}
    is_token = torch.empty(0, dtype=torch.bool)

    def accumulate(source: str, _: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        inputs = arguments[0].flatten(end_dim=-2)
        # A pooler sees one vector a row, and so no padding.
        if len(inputs) == len(is_token):
            inputs = inputs[is_token]
        inputs = inputs.float()
        if source not in grams:
            grams[source] = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
        grams[source].addmm_(inputs.T, inputs)

    readers = {m.source: name for layer in layout.layers for name, m in layer.matrices.items()}
    for source, name in readers.items():
        module = model.get_submodule(name.removesuffix(".weight"))
        module.register_forward_pre_hook(partial(accumulate, source))
    model.config.use_cache = False
    pad_id = getattr(model.config, "pad_token_id", None) or 0
    for batch in length_batches(rows, token_budget):
        inputs = pad([rows[row] for row in batch], pad_id, device)
        is_token = inputs["attention_mask"].flatten().bool()
        model.base_model(**inputs)
    for source, gram in grams.items():
        if not gram.trace().isfinite():
            raise RaymergeError(
                f"{expert}: the inputs of {readers[source]} are NaN or overflow. "
                "Check its weights, or use `statistics: data-free`."
            )
    return {source: gram.cpu() for source, gram in grams.items()}

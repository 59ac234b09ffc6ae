"""Whether the installed vLLM can run a model, as far as that is known before an engine starts."""

import os
import re
from functools import cache
from unittest import mock

from raymerge.evaluation.engines.vllm_engine import ENVIRONMENT, relay_logs
from raymerge.models.layout.layers import Layout
from raymerge.models.layout.routed_experts import is_routed


def vllm_obstacle(layout: Layout, precision: str, on_gpu: bool) -> str | None:
    """Say why vLLM can't run this model, or return None if no reason is known."""
    has_delta_net = any(".linear_attn." in name for name in layout.shapes)
    if has_delta_net and not on_gpu and precision != "bfloat16":
        return f"On a CPU vLLM runs a {layout.architecture} only with `precision: bfloat16`"
    # Other classes import no image code, and asking vLLM takes seconds.
    if layout.towers or has_delta_net:
        return _class_obstacle(layout.architecture, bool(layout.towers))
    return None


def is_doubtful(layout: Layout, on_gpu: bool) -> bool:
    """Whether only starting an engine can show that vLLM runs this model.

    That is so for a multimodal model and, on a CPU, for routed experts and convolutions.
    """
    is_plain = not any(is_routed(name) or len(x) > 2 for name, x in layout.shapes.items())
    return bool(layout.towers) or not (on_gpu or is_plain)


@cache
def _class_obstacle(architecture: str, needs_own_code: bool) -> str | None:
    with mock.patch.dict(os.environ, ENVIRONMENT):
        relay_logs()
        from vllm.model_executor.models.registry import ModelRegistry

        if architecture not in ModelRegistry.models:
            return f"vLLM has no {architecture}" if needs_own_code else None
        try:
            # vLLM imports the class in another process, so this one makes no CUDA context.
            ModelRegistry.models[architecture].inspect_model_cls()
        except Exception as error:  # An import may raise anything.
            causes = re.findall(r"^\w+Error: (.+)", str(error), re.MULTILINE) or [str(error)]
            return f"vLLM can't import its {architecture} ({causes[0]:.200})"
    return None

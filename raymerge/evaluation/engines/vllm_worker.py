"""What runs in each of vLLM's workers: swapping its weights, and keeping what a sleep drops."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from raymerge.evaluation.engines.handover import received
from raymerge.evaluation.engines.vllm_loaders import for_gpt_oss, name_partial_loaders
from raymerge.models.layout.layers import Weights

# Anything larger is a cache or a work space, whose content needn't last.
_LARGEST_CONSTANT_BYTES = 2**28
# From a module to its attention backend or its kernel, and to what those hold.
_HELPER_DEPTH = 3


class WorkerExtension:
    """vLLM adds these methods to each of its workers."""

    def take_weights(self: Any, weights: Weights | str) -> list[str]:
        """Load these weights, or those handed over in a folder. Returns the names left unfilled."""
        # An override can only make this None, which gpt-oss's loader takes for a quantiser.
        vars(self.model_config.hf_config).pop("quantization_config", None)
        # vLLM only logs them, by names that not every model reports. So each is marked instead.
        named = self.get_model().named_parameters()
        marked = {name: x for name, x in named if x.numel() and x.is_floating_point()}
        for weight in marked.values():
            _first_entry(weight).fill_(torch.finfo(weight.dtype).min)
        given = received(weights, self.rank) if isinstance(weights, str) else weights
        if self.model_config.hf_config.model_type == "gpt_oss":
            given = for_gpt_oss(given, marked, self.rank)
        name_partial_loaders(marked.values())
        self.reload_weights(weights_iterator=given)
        return [name for name, x in marked.items() if _first_entry(x) == torch.finfo(x.dtype).min]

    def save_constants(self: Any) -> None:
        """Copy to the host the tensors that are neither weights nor buffers, as ALiBi's slopes are.

        A level-2 sleep keeps only buffers, and a load restores only weights.
        """
        model = self.get_model()
        seen = {x.untyped_storage().data_ptr() for x in chain(model.parameters(), model.buffers())}
        self._raymerge_constants = []
        for module in model.modules():
            for tensor in _unregistered_tensors(module, _HELPER_DEPTH):
                storage = tensor.untyped_storage()
                is_constant = not tensor.is_meta and 0 < storage.nbytes() <= _LARGEST_CONSTANT_BYTES
                if is_constant and storage.data_ptr() not in seen:
                    seen.add(storage.data_ptr())
                    saved = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                    self._raymerge_constants.append((storage, saved))

    def restore_constants(self: Any) -> None:
        while self._raymerge_constants:
            storage, saved = self._raymerge_constants.pop()
            storage.copy_(saved)

    def leave_process_group(self: Any) -> None:
        """Give up torch's default process group, which the rounds and the polish need."""
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

        destroy_model_parallel()
        destroy_distributed_environment()

    def make_process_group(self: Any) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.platforms import current_platform
        from vllm.utils.network_utils import get_file_store_init_method
        from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

        method, backend = get_file_store_init_method(), current_platform.dist_backend
        with set_current_vllm_config(self.vllm_config):
            init_worker_distributed_environment(
                self.vllm_config, self.rank, method, self.local_rank, backend
            )

    def repack_routed_experts(self: Any) -> None:
        """Pack a mixture's experts for the CPU's kernel, which a reload leaves unpacked."""
        for module in self.get_model().modules():
            kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
            if kernel and hasattr(module, "w13_weight"):
                kernel.fused_experts.process_weights_after_loading(module)

    def repack_tied_head(self: Any) -> None:
        """Refresh the CPU's packed copy of the embeddings, which a reload leaves stale."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)


def _first_entry(weight: torch.Tensor) -> torch.Tensor:
    return weight.data[(0,) * weight.dim()]


def _unregistered_tensors(value: object, depth: int) -> Iterator[torch.Tensor]:
    """Yield the tensors among an object's attributes, and among those of its helpers."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _unregistered_tensors(item, depth)
    elif depth and (isinstance(value, torch.nn.Module) or type(value).__module__[:5] == "vllm."):
        for name, held in getattr(value, "__dict__", {}).items():
            if name != "kv_cache":
                yield from _unregistered_tensors(held, depth - 1)

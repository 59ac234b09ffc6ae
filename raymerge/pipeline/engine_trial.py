"""Trying vLLM on a model that it may not run, before a job with `engine: auto` relies on it."""

import logging

from raymerge.evaluation.engines.vllm_support import is_doubtful
from raymerge.pipeline.context import EvalContext
from raymerge.runtime.worker import Work, Worker

log = logging.getLogger(__name__)


def vllm_failure(bench: EvalContext) -> str | None:
    """Start the run's engine on the base, and return a notice if transformers must stand in."""
    plan, settings = bench.plan, bench.settings
    if (
        not settings.uses_vllm
        or settings.shards > 1
        or not is_doubtful(plan.layout, settings.on_gpu)
    ):
        return None
    ((_, reason),) = bench.executor.map(_load_base, [None], Work.ENGINE)
    return reason and (
        f"vLLM failed on this {plan.layout.architecture} ({reason}), so generation runs on "
        "transformers, which is slower."
    )


def _load_base(worker: Worker, _: None) -> str | None:
    try:
        worker.load(worker.plan.base)
    except Exception as error:  # Each of vLLM's models and kernels has its own demands.
        log.debug("vLLM failed.", exc_info=True)
        # Its first sentence, since the advice that follows is what `auto` is about to take.
        said = " ".join(str(error).removeprefix(f"{worker.plan.base}: ").split())
        return said.partition(". ")[0][:200] or type(error).__name__
    return None

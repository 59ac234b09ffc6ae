"""Merge methods: the experts' task vectors for one tensor in, the merged task vector out.

Each task vector is read from disk when it is asked for. A method that keeps none of them, nor a
view of one, takes the same memory for any number of experts.
"""

from functools import cache

from raymerge.job_anchor import Anchor, installed_methods
from raymerge.methods.ace import ace
from raymerge.methods.arithmetic import average, task_arithmetic
from raymerge.methods.cart import cart
from raymerge.methods.consensus import consensus
from raymerge.methods.dare import dare, dare_ties
from raymerge.methods.doge import doge
from raymerge.methods.fisher import fisher
from raymerge.methods.iso_c import iso_c, iso_cts
from raymerge.methods.method import SCALES_NEAR_ONE, MergeMethod, installed_method
from raymerge.methods.regmean import regmean
from raymerge.methods.ties import ties
from raymerge.methods.tsv import tsv
from raymerge.methods.wudi import wudi

_SUM_SCALES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
_MEAN_SCALES = (0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
_ISO_SCALES = (0.6, 0.8, 1.0, 1.3, 1.6, 1.9, 2.2, 2.6)
_WUDI_SCALES = (0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.2, 1.4)
_DROPS, _ALPHAS = {"drop": (0.1, 0.5, 0.9)}, {"alpha": (0.5, 0.8, 0.95)}

METHODS = {
    "average": MergeMethod(average, 1.0, _MEAN_SCALES),
    "task-arithmetic": MergeMethod(task_arithmetic, 0.3, _SUM_SCALES, tensors="all"),
    "ties": MergeMethod(ties, 0.3, _SUM_SCALES, {"density": (0.1, 0.2, 0.5)}),
    "dare": MergeMethod(dare, 0.3, _SUM_SCALES, _DROPS, tensors="all"),
    "dare-ties": MergeMethod(dare_ties, 0.3, _SUM_SCALES, _DROPS),
    "consensus": MergeMethod(consensus, 0.3, _SUM_SCALES, {"threshold": (0.2, 0.4, 0.6)}),
    "cart": MergeMethod(cart, searched={"rank": (0.08, 0.24), "strength": (0.5, 1.0, 2.0)}),
    "tsv": MergeMethod(tsv),
    "iso-c": MergeMethod(iso_c, 1.3, _ISO_SCALES),
    "iso-cts": MergeMethod(iso_cts, 1.5, _ISO_SCALES, {"common": (0.6, 0.8, 0.9)}),
    "wudi": MergeMethod(wudi, 1.0, _WUDI_SCALES, {"steps": (300, 1000)}),
    "doge": MergeMethod(doge, 1.0, (0.5, 1.0, 1.5, 2, 3, 4, 6, 8), {"eta": (0.07, 0.2)}),
    "ace": MergeMethod(ace, searched={"epsilon": (1e-5, 2e-4, 4e-2)}),
    "regmean": MergeMethod(regmean, searched=_ALPHAS),
    # These two are built for the whole model at once, in `assembly/`, and start from these rules.
    "regmean++": MergeMethod(regmean, searched=_ALPHAS),
    "adamerging": MergeMethod(task_arithmetic, 1.0, (0.8, 0.9, 1.0, 1.1, 1.2)),
    "fisher": MergeMethod(fisher, 1.0, _MEAN_SCALES, tensors="all"),
}


@cache
def method_named(name: str) -> MergeMethod:
    return METHODS.get(name) or installed_method(installed_methods()[name])


def method_of(anchor: Anchor) -> MergeMethod:
    """A checkpoint is its own mean."""
    return method_named(anchor.name) if anchor.name else MergeMethod(average, 1.0, SCALES_NEAR_ONE)

"""Each method that a peer has, with the settings that make the two sides the same method."""

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.peers.checkpoints import FEW_ROWS, ROWS

FUSION_BENCH, MERGEKIT = "FusionBench", "mergekit"


@dataclass(frozen=True)
class Case:
    label: str
    ours: dict[str, Any]
    peer: str
    theirs: str
    options: dict[str, Any] = field(default_factory=dict)
    rows: int = 0
    #: Whether our Fisher estimate takes every sign as +1, which makes it FusionBench's.
    unsigned: bool = False


# FusionBench takes any tensor of two dimensions for a linear weight.
_LINEAR = {"exclude_keys": ["vision_model.embeddings.position_embedding.weight"]}
_ALL = {"tensors": "all"}
_TIES = {"scaling_factor": 0.3, "threshold": 20, "remove_keys": [], "merge_func": "sum"}
_DARE = {"scaling_factor": 0.3, "only_on_linear_weights": False, "rescale": True}
_SUM = {"lambda": 0.3, "normalize": False}
_REGMEAN = {
    "num_regmean_examples": ROWS, "exclude_param_names_regex": [], "weight_transpose": True,
    "reduce_non_diagonal_ratio": 0.95, "dataloader_kwargs": {"batch_size": 32},
}  # fmt: skip
_FISHER = {
    "num_fisher_examples": ROWS, "exclude_param_names_regex": [], "normalize_fisher_weight": False,
    "minimal_fisher_weight": 1e-20, "dataloader_kwargs": {"batch_size": 1},
}  # fmt: skip
_ADAMERGING = {
    "weights": None, "init_values": 0.3, "clamp_weights": False, "tie_weights": True,
    "strict": False, "optimizer": "adam", "lr": 1e-3, "max_steps": 20, "batch_size": FEW_ROWS,
    "num_workers": 0,
}  # fmt: skip

CASES = [
    Case("average", {"name": "average"}, FUSION_BENCH, "SimpleAverageAlgorithm"),
    Case("average", {"name": "average"}, MERGEKIT, "linear"),
    Case("task-arithmetic", {"name": "task-arithmetic"}, FUSION_BENCH, "TaskArithmeticAlgorithm",
         {"scaling_factor": 0.3}),
    Case("task-arithmetic", {"name": "task-arithmetic"}, MERGEKIT, "task_arithmetic", _SUM),
    Case("ties", {"name": "ties", "trim": "model", **_ALL}, FUSION_BENCH, "TiesMergingAlgorithm",
         _TIES),
    Case("ties", {"name": "ties", "combine": "mean", "scale": 1.0, **_ALL}, MERGEKIT, "ties",
         {"density": 0.2, "normalize": True}),
    *(
        case
        for drop in (0.0, 0.5)
        for case in (
            Case(f"dare, drop {drop:g}", {"name": "dare", "drop": drop}, FUSION_BENCH,
                 "DareTaskArithmetic", _DARE | {"sparsity_ratio": drop}),
            Case(f"dare, drop {drop:g}", {"name": "dare", "drop": drop}, MERGEKIT, "dare_linear",
                 _SUM | {"density": 1 - drop}),
            Case(f"dare-ties, drop {drop:g}", {"name": "dare-ties", "drop": drop, **_ALL},
                 FUSION_BENCH, "DareTiesMerging",
                 _TIES | _DARE | {"sparsity_ratio": drop, "threshold": 99.9999}),
            Case(f"dare-ties, drop {drop:g}", {"name": "dare-ties", "drop": drop, **_ALL},
                 MERGEKIT, "dare_ties", _SUM | {"density": 1 - drop}),
        )
    ),
    Case("tsv", {"name": "tsv"}, FUSION_BENCH, "TaskSingularVectorMerging", _LINEAR),
    Case("iso-c", {"name": "iso-c"}, FUSION_BENCH, "IsotropicMergingInCommonSubspace",
         {"scaling_factor": 1.3, **_LINEAR}),
    Case("iso-cts", {"name": "iso-cts"}, FUSION_BENCH, "IsotropicMergingInCommonAndTaskSubspace",
         {"scaling_factor": 1.5, "common_space_fraction": 0.8, **_LINEAR}),
    Case("wudi", {"name": "wudi"}, FUSION_BENCH, "WUDIMerging", {"iter_num": 300, **_LINEAR}),
    Case("doge", {"name": "doge"}, FUSION_BENCH, "DOGE_TA_Algorithm",
         {"subspace": 6, "K": 30, "lamda": 0.07}),
    Case("regmean", {"name": "regmean"}, FUSION_BENCH, "RegMeanAlgorithmForCLIP", _REGMEAN, ROWS),
    Case("regmean++", {"name": "regmean++"}, FUSION_BENCH, "RegMeanAlgorithmForCLIPPlusPlus",
         _REGMEAN, ROWS),
    Case("fisher", {"name": "fisher"}, FUSION_BENCH, "FisherMergingForCLIPVisionModel", _FISHER,
         ROWS),
    Case("fisher, signs all +1", {"name": "fisher"}, FUSION_BENCH,
         "FisherMergingForCLIPVisionModel", _FISHER, ROWS, unsigned=True),
    Case("adamerging, 20 steps", {"name": "adamerging", "steps": 20}, FUSION_BENCH,
         "CLIPLayerWiseAdaMergingAlgorithm", _ADAMERGING, FEW_ROWS),
]  # fmt: skip
# Where the two differ by more than rounding should, these show whether it is rounding all the same.
CASES += [
    replace(
        case, label=f"{case.label}, theirs in float64", options=case.options | {"float64": True}
    )
    for case in CASES
    if case.label in ("regmean", "regmean++")
]

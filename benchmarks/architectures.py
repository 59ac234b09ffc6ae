"""Which of transformers' architectures merge, on tiny models made from their configs.

    python -m benchmarks.architectures [--method two-sided] [NAME …]

The one expert is the base with noise. It passes if the export gives that expert's outputs.
"""

import argparse
import json
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForMaskedLM
from transformers.models.auto import modeling_auto

import raymerge
from raymerge.cli.doctor.random_llama import SMALL
from raymerge.report.logs import quiet_console
from raymerge.report.progress import silence_libraries

_TINY = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "ffn_dim": 48,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 4,
    "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8,
    "rotary_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_MAX_PARAMETERS = 2e7
_IDS = torch.tensor([[5, 9, 12, 30, 7, 8]])


def tiny_model(name: str, auto_class: Any) -> Any:
    """Return a tiny model that runs, or raise."""
    config_class: Any = CONFIG_MAPPING[name]
    usual = config_class()
    own = {usual.attribute_map.get(key, key): value for key, value in _TINY.items()}
    config = config_class(**{key: value for key, value in own.items() if key in vars(usual)})
    with torch.device("meta"):
        if auto_class.from_config(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("Its config has sizes of its own.")
    model = auto_class.from_config(config).float().eval()
    model(_IDS)
    return model


@torch.no_grad()
def outcome(name: str, auto_class: Any, folder: Path, job: dict[str, Any]) -> str:
    try:
        model = tiny_model(name, auto_class)
        model.save_pretrained(folder / "base")
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.003)
        model.save_pretrained(folder / "expert")
        expected = auto_class.from_pretrained(folder / "expert")(_IDS).logits
    except Exception:  # Each architecture has its own demands on a config.
        return "no tiny model"
    keys = {"base": str(folder / "base"), "experts": {"only": str(folder / "expert")}}
    try:
        with torch.enable_grad():
            raymerge.merge(job | keys, folder / "out", overrides={"store": folder / "store"})
        found = auto_class.from_pretrained(folder / "out/model")(_IDS).logits
    except raymerge.RaymergeError as error:
        print(f"{name}: {str(error)[-160:]}", flush=True)
        return "refused"
    except Exception as error:
        print(f"{name}: {error!r:.200}", flush=True)
        return "crashed"
    return "merged" if torch.allclose(found, expected, rtol=1e-2, atol=1e-3) else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description="Merge a tiny model of each architecture.")
    parser.add_argument("--method", choices=("average", "bmm", "two-sided"), default="average")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    silence_libraries()
    warnings.simplefilter("ignore")
    kinds: dict[str, Any] = dict.fromkeys(
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM
    )
    encoders = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    kinds |= dict.fromkeys(encoders, AutoModelForMaskedLM)
    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as shared, quiet_console():
        words = SMALL.generation_job(Path(shared))
        job: dict[str, Any] = {"method": "average", "resources": {"workers": 1}}
        if options.method != "average":
            method = {"name": options.method, "rounds": 1, "anchor": "average"}
            task = words["tasks"][0] | {"expert": "only"}
            job |= {"tasks": [task], "tokenizer": words["base"], "engine": "transformers"}
            job |= {"method": method if options.method == "two-sided" else "bmm", "polish": False}
            kinds = {name: kind for name, kind in kinds.items() if name not in encoders}
        for name in options.names or kinds:
            with tempfile.TemporaryDirectory() as folder:
                outcomes[outcome(name, kinds[name], Path(folder), job)].append(name)
    for result, names in outcomes.items():
        print(f"{result}: {len(names)}. {json.dumps(names)}")


if __name__ == "__main__":
    main()

"""One merge by FusionBench, in its own environment: FOLDER CLASS OPTIONS ROWS OUT.

Prints the seconds from the checkpoints on disk to the merged weights in memory.
"""

import json
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
from bidict import bidict
from fusion_bench import BaseModelPool
from lightning import Fabric
from omegaconf import DictConfig
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import CLIPImageProcessor, CLIPModel, CLIPVisionModel


def main(folder: Path, name: str, options: dict[str, Any], rows: str, out: str) -> None:
    torch.set_num_threads(1)
    dtype = torch.float64 if options.pop("float64", False) else torch.float32
    experts = list(json.loads((folder / "experts.json").read_text()))
    paths = {"_pretrained_": folder / "tower"} | {
        expert: folder / "experts" / expert for expert in experts
    }
    pool = BaseModelPool({each: str(path) for each, path in paths.items()})
    pool.load_model = lambda each, **_: CLIPVisionModel.from_pretrained(paths[each], dtype=dtype)
    pool.load_processor = lambda: CLIPImageProcessor.from_pretrained(folder / "clip")
    pool.load_train_dataset = pool.load_test_dataset = lambda each: [
        (Image.open(path), 0) for path in sorted((folder / f"rows-{rows}" / each).iterdir())
    ]
    method_class = pkgutil.resolve_name(f"fusion_bench.method.{name}")
    # Its RegMean++ for CLIP has a plain dict here, and so can't be constructed.
    mappings = (vars(each).get("_config_mapping", {}) for each in reversed(method_class.__mro__))
    if "PlusPlus" in name:
        method_class._config_mapping = bidict(
            pair for mapping in mappings for pair in mapping.items()
        )
    method = method_class(DictConfig(options)) if "AdaMerging" in name else method_class(**options)
    method._fabric_instance = Fabric(accelerator="cpu", devices=1)
    # Its own heads are for the papers' data sets, so it is given ours.
    method.setup_zero_shot_classification_head = method.log_hyperparams = lambda *_: None
    method.visual_projection = CLIPModel.from_pretrained(folder / "clip").visual_projection
    method.visual_projection.requires_grad_(False).to(dtype)
    method.logit_scale_exp = 1.0
    heads = {
        expert: load_file(folder / "heads" / expert / "model.safetensors") for expert in experts
    }
    method.zeroshot_weights = {
        each: head["classifier.weight"].to(dtype) for each, head in heads.items()
    }
    pool.load_model("_pretrained_")
    started = time.process_time()
    merged = method.run(pool).state_dict()
    seconds = time.process_time() - started
    save_file({key: weight.detach().clone().contiguous() for key, weight in merged.items()}, out)
    print(f"\n{seconds}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), *sys.argv[4:6])

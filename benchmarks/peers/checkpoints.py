"""A small CLIP made from a config, and eight experts trained from it: two on each image task."""

import copy
import json
from pathlib import Path

import torch
from transformers import (
    AutoTokenizer,
    CLIPConfig,
    CLIPImageProcessorPil,
    CLIPModel,
)

from benchmarks.image_training import SIDE, fit, read_images
from benchmarks.train_experts import ENCODER, SUITES
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.zero_shot import HEAD_TENSOR, HeadMaker, ZeroShotClassifier
from raymerge.models.layout.discovery import find_layout

ROWS, FEW_ROWS = 256, 16
TEMPLATES = ["{}"]
_TRAINING_ROWS, _RATE = 640, 1e-4


def make_checkpoints(data: Path, folder: Path) -> None:
    """`experts.json` comes last, with each expert's classes."""
    torch.manual_seed(0)
    tower = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 4}
    tower |= {"num_attention_heads": 3, "image_size": SIDE, "patch_size": 8}
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {
        "num_attention_heads": 1,
        "vocab_size": 30522,
        "eos_token_id": 102,
        "bos_token_id": 101,
    }
    config = CLIPConfig(vision_config=tower, text_config=text, projection_dim=32)
    config.logit_scale_init_value = 4.0
    square = {"height": SIDE, "width": SIDE}
    processor = CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=square)
    for part in (CLIPModel(config), processor, AutoTokenizer.from_pretrained(ENCODER)):
        part.save_pretrained(folder / "clip")
    base = Checkpoint(folder / "clip")
    start = find_layout(base, generates=False).load(base, torch.float32)
    start.save_pretrained(folder / "tower")
    experts = {}
    for task in SUITES["images4"].tasks:
        images, labels = read_images(data / "images" / task / "train.parquet")
        classes = sorted(set(labels))
        for half in (0, 1):
            name, rows = f"{task}-{half}", slice(half, 2 * _TRAINING_ROWS, 2)
            head = HeadMaker(base).make(classes, TEMPLATES, folder / "heads" / name)
            frozen = torch.nn.Parameter(head.read(HEAD_TENSOR), requires_grad=False)
            model = ZeroShotClassifier(copy.deepcopy(start), frozen, config)
            trained = list(model.base_model.vision_model.requires_grad_().parameters())
            pixels = processor(images[rows], return_tensors="pt")["pixel_values"]
            targets = list(map(classes.index, labels[rows]))
            fit(model, [{"params": trained, "lr": _RATE}], pixels, targets, epochs=2)
            model.base_model.save_pretrained(folder / "experts" / name)
            for count in (ROWS, FEW_ROWS):
                (found := folder / f"rows-{count}" / name).mkdir(parents=True, exist_ok=True)
                for number, image in enumerate(images[rows][:count]):
                    image.save(found / f"{number:03}.png")
            experts[name] = classes
    (folder / "experts.json").write_text(json.dumps(experts))

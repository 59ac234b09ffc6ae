"""The examples of docs/extending.md, applied to a copy of the package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CTRLConfig

import raymerge
from tests.helpers import plan_of, result_of, trials_of, weights_of
from tests.suites import encode_texts, make_tokenizer, read_rows, save
from tests.tiny import nudged

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


@pytest.fixture(scope="module")
def extended(text_job, tmp_path_factory):
    """A folder in which the extended package has merged the text suite and a CTRL."""
    folder = tmp_path_factory.mktemp("extended")
    shutil.copytree(Path(raymerge.__file__).parent, folder / "raymerge")
    blocks = re.findall(r'```(\w+) title="(.+?)"\n(.*?)```', PAGE.read_text(), re.DOTALL)
    assert [language for language, *_ in blocks].count("diff") == 5
    for language, name, text in blocks:
        if language == "diff":
            before, added = (line[1:] for line in text.splitlines(keepends=True))
            text = (folder / name).read_text().replace(before, before + added, 1)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    config = CTRLConfig(vocab_size=32, n_embd=16, dff=24, n_layer=2, n_head=2)
    save(folder / "base", base := AutoModelForCausalLM.from_config(config))
    nudged(base, folder / "expert")
    ctrl = {"base": str(folder / "base"), "experts": {"one": str(folder / "expert")}}
    assert plan_of(ctrl).layout.family.name != "ctrl"
    keys = {"method": "median", "tasks.low.kind": "text-ordinal"}
    damped = {"method": {"name": "damped", "anchor": "average"}, "search.trials": 4}
    program = (
        "import raymerge; from raymerge.runtime import executors; "
        "executors._uses_ray = lambda *_: False; "
        f"raymerge.search({str(text_job)!r}, 'damped', overrides={damped}); "
        "raymerge.merge('damped/front/' + __import__('os').listdir('damped/front')[0], 'trial'); "
        f"raymerge.merge({str(text_job)!r}, 'text', overrides={keys}); "
        f"raymerge.merge({ctrl | {'method': {'name': 'bmm', 'ridge': 1e-4}}}, 'ctrl')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    return folder


def test_the_task_kind(extended, text_job):
    rows = read_rows(text_job.parent / "low" / "test.jsonl")
    model = raymerge.load_classifier(extended / "text" / "model", "low")
    predicted = model(**encode_texts(make_tokenizer(True), rows)).logits.argmax(dim=1)
    expected = np.corrcoef(predicted, [row["label"] == "low" for row in rows])[0, 1]
    found = result_of(extended / "text")["scores"]["merged"]["test"]["tasks"]["low"]
    assert found == pytest.approx(expected)


def test_the_family(extended):
    assert result_of(extended / "ctrl")["family"] == "ctrl"
    expert = load_file(extended / "expert" / "model.safetensors")
    name = "transformer.h.1.ffn.0.weight"
    torch.testing.assert_close(weights_of(extended / "ctrl")[name], expert[name], atol=0.02, rtol=0)


def test_the_solver(extended, text_job):
    method = yaml.safe_load((extended / "trial" / "recipe.yaml").read_text())["method"]
    assert len({trial["keep"] for trial in trials_of(extended / "damped")}) == 4
    name = "encoder.layer.1.output.dense.weight"
    base = load_file(text_job.parent / "base" / "model.safetensors")[name]
    folders = (text_job.parent / "experts").iterdir()
    deltas = torch.stack(
        [load_file(x / "model.safetensors")[f"bert.{name}"] - base for x in folders]
    )
    agree = deltas.sign().sum(dim=0).abs() == len(deltas)
    change = method["anchor"]["scale"] * deltas.mean(dim=0) * torch.where(agree, 1, method["keep"])
    torch.testing.assert_close(weights_of(extended / "trial")[name], base + change)


def test_the_rule_and_the_stage(extended, text_job):
    merged, result = weights_of(extended / "text"), result_of(extended / "text")
    experts = [load_file(x / "model.safetensors") for x in (text_job.parent / "experts").iterdir()]
    for name, weight in merged.items():
        middle = torch.stack([expert[f"bert.{name}"] for expert in experts]).median(dim=0).values
        torch.testing.assert_close(weight, middle)
    base = load_file(text_job.parent / "base" / "model.safetensors")
    change = torch.cat([(merged[name] - base[name]).flatten() for name in merged])
    assert result["drift"] == pytest.approx(float(change.norm()), rel=1e-4)
    assert "drift" in result["stage_seconds"]

"""What trainers leave behind: steps, shards and subfolders, and experts that name no base."""

import json
import shlex
import shutil
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from accelerate.utils import merge_fsdp_weights
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import raymerge
from raymerge.cli.commands import app
from raymerge.config.job_file import load_job
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints import finder, runs
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.pipeline.check import check_job
from raymerge.storage.store.artifacts import Store
from raymerge.storage.store.inventory import take_inventory
from tests.helpers import ctrl_c_at, plan_of, weights_of
from tests.suites import make_tokenizer, save, write_rows
from tests.tiny import nudged, text_config

STEPS = [f"checkpoint-{step}" for step in (500, 1000, 1500)]
PAIR = {"a": "run/checkpoint-500", "b": "run/checkpoint-1000"}


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A base, and a run whose steps have a trainer's state and no tokenizer."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(text_config("llama", max_position_embeddings=64))
    save(tmp_path / "base", model, make_tokenizer(encoder=False))
    save(tmp_path / "run", make_tokenizer(encoder=False))
    for step in STEPS:
        nudged(model, tmp_path / "run" / step)
        torch.save({"state": {}}, tmp_path / "run" / step / "optimizer.pt")
    return model


def assert_is_mean(out, folders):
    held = [load_file(Path(folder, "model.safetensors")) for folder in folders]
    mean = {name: torch.stack([each[name] for each in held]).mean(0) for name in held[0]}
    torch.testing.assert_close(weights_of(Path(out)), mean, atol=1e-6, rtol=0)


def recipe_in(out):
    return yaml.safe_load(Path(out, "recipe.yaml").read_text())


def write_card(folder, named):
    Path(folder, "README.md").write_text(f"---\n{yaml.safe_dump({'base_model': named})}---\n")


def save_adapter(base_folder, folder, named):
    settings = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_folder), settings)
    model.save_pretrained(folder)
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": named}))
    model.merge_and_unload().save_pretrained(f"{folder}-folded")


def task_of(expert, name="task"):
    rows = [{"prompt": f"w{a} w{b} is", "answer": "w1"} for a in range(8) for b in range(6)]
    data = str(write_rows(Path("rows.jsonl").absolute(), rows))
    return {"name": name, "kind": "generation", "expert": expert, "data": data, "max_new_tokens": 2}


@pytest.mark.parametrize("keys", [{}, {"base": "base"}])
def test_a_pattern_averages_a_run_and_its_recipe_outlasts_the_store(base, keys):
    Path("run/checkpoint-notes.txt").touch()
    raymerge.merge({"experts": {"run": "run/checkpoint-*"}, **keys}, "out")
    assert_is_mean("out", [f"run/{step}" for step in STEPS])
    assert AutoTokenizer.from_pretrained("out/model").encode("w0") == [7]
    assert [Path(x["checkpoint"]).name for x in recipe_in("out")["experts"].values()] == STEPS
    nudged(base, "run/checkpoint-2000")
    take_inventory(Store(None).place, clean=True)
    assert not list(Store(None).place.glob("means/*"))
    raymerge.merge("out/recipe.yaml", "again")
    torch.testing.assert_close(weights_of(Path("again")), weights_of(Path("out")), atol=0, rtol=0)


def test_a_task_of_a_pattern_is_shared_among_its_steps_and_errors_keep_their_place(base):
    job = {"base": "base", "tasks": [task_of("run/checkpoint-*"), task_of(None, "guard")]}
    tasks = plan_of(job).job_tasks
    assert [task.expert and task.expert.folder.name for task in tasks] == [*STEPS[::-1], None]
    assert [task.spec.weight for task in tasks] == [1 / 3] * 3 + [1]
    with pytest.raises(RaymergeError, match=r"tasks\.1\.expert.*no folder"):
        plan_of(job, {"tasks.guard.expert": "run/other"})
    with pytest.raises(RaymergeError, match=r"experts\.x: no folder matches run/step-\*"):
        plan_of({"experts": {"x": "run/step-*"}})


def test_a_tokenizer_that_only_the_run_has_is_named(base):
    tokenizer = make_tokenizer(encoder=False)
    tokenizer.chat_template = "{{ messages }}"
    tokenizer.save_pretrained("run")
    (notice,) = plan_of({"base": "base", "experts": PAIR, "method": "average"}).notices
    assert "run has a tokenizer that isn't the base's" in notice


def test_a_hub_models_subfolders_are_fetched_alone_and_pinned(base, tmp_path, monkeypatch):
    files = [x.relative_to("run").as_posix() for x in Path("run").rglob("*.*")]
    snapshot = tmp_path / "cache" / ("c" * 40)

    def download(repository, revision, allow_patterns):
        assert repository == "org/name"
        for name in (x for x in files if any(fnmatch(x, each) for each in allow_patterns)):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path("run", name), snapshot / name)
        return snapshot

    monkeypatch.setattr(finder, "snapshot_download", download)
    monkeypatch.setattr(runs, "list_repo_files", lambda *_, **__: files)
    experts = {"a": {"checkpoint": "org/name", "subfolder": STEPS[0]}, "b": f"org/name/{STEPS[1]}"}
    raymerge.merge({"base": "base", "experts": experts, "method": "average"}, "out")
    assert_is_mean("out", PAIR.values())
    assert not (snapshot / STEPS[2]).exists()
    assert not list(snapshot.rglob("optimizer.pt"))
    pinned = {"checkpoint": f"org/name/{STEPS[0]}", "revision": snapshot.name}
    assert recipe_in("out")["experts"]["a"] == pinned
    assert "base_model:\n- org/name\n" in Path("out/model/README.md").read_text()
    plan = plan_of({"base": "base", "experts": {"run": "org/name/checkpoint-*"}})
    assert [each.checkpoint.folder.name for each in plan.experts] == STEPS
    with pytest.raises(RaymergeError, match="'org/name' has no model in 'other'"):
        plan_of({"base": "base", "experts": {"a": "org/name/other"}})


VERL = ["step/actor/model_world_size_2_rank_0.pt", "step/actor/huggingface/config.json"]
ZERO = ["step/global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt", "step/zero_to_fp32.py"]


@pytest.mark.parametrize(
    ("files", "named", "command"),
    [
        *(
            (VERL, name, r"verl.model_merger merge --backend fsdp --local_dir \S+/step/actor ")
            for name in ("step", "step/actor", "step/actor/huggingface")
        ),
        (["step/actor/dist_ckpt/__0_0.distcp"], "step/actor", "--backend megatron"),
        (ZERO, "step", r"python \S+/step/zero_to_fp32.py \S+/step \S+/step --safe"),
        (ZERO, "step/global_step5", r"python \S+/step/zero_to_fp32.py \S+/step "),
    ],
)
def test_shards_are_refused_with_the_command_that_joins_them(base, files, named, command):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    with pytest.raises(RaymergeError, match=rf"experts\.a: .*{command}"):
        plan_of({"base": "base", "experts": {"a": named}})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("inner", "join"), [("pytorch_model_fsdp_0", merge_fsdp_weights), ("", dcp_to_torch_save)]
)
def test_a_distributed_checkpoint_merges_once_it_is_joined_as_advised(base, inner, join):
    state = load_file("run/checkpoint-500/model.safetensors")
    dcp.save({"model": state}, checkpoint_id=Path("step", inner), no_dist=True)
    dcp.save({"optimizer": state}, checkpoint_id="step/optimizer_0", no_dist=True)
    job = {"base": "base", "experts": {"a": "step"}, "method": "average"}
    with pytest.raises(RaymergeError, match=r"FSDP shards .* copy the model's config") as refusal:
        plan_of(job)
    join(*shlex.split(str(refusal.value).split("`")[1])[-2:])
    shutil.copy("base/config.json", "step")
    raymerge.merge(job, "out")
    assert_is_mean("out", ["run/checkpoint-500"])


def test_weights_that_zero_3_left_empty_are_not_blamed_on_the_base(base):
    path = "run/checkpoint-500/model.safetensors"
    save_file({name: torch.zeros(0) for name in load_file(path)}, path)
    with pytest.raises(RaymergeError, match="without gathering ZeRO-3's"):
        plan_of({"base": "base", "experts": PAIR})


def test_the_base_is_taken_from_cards_that_agree_on_a_parent_that_can_be_had(base):
    def base_for(*named):
        for folder, name in zip(PAIR.values(), named, strict=True):
            write_card(folder, name)
        plan = plan_of({"experts": PAIR})
        return "mean" if isinstance(plan.base, ExpertMean) else plan.base.folder.name, plan.notices[
            0
        ]

    save("stranger", AutoModelForCausalLM.from_config(base.config))
    for named, chosen, reason in [
        (("base", ["base"]), "base", "the model cards name it"),
        (("base", None), "mean", "checkpoint-1000 names no base"),
        (("base", ["base", "stranger"]), "mean", "checkpoint-1000 names no base"),
        (("base", "stranger"), "mean", "the model cards name base and stranger"),
        (("run/lost", "run/lost"), "mean", "can't be had"),
        (("stranger", "stranger"), "mean", "isn't their parent"),
    ]:
        found, notice = base_for(*named)
        assert found == chosen
        assert reason in notice


def test_adapters_give_the_base_or_are_folded_into_their_own_models(base):
    save_adapter("base", "one", "base")
    save_adapter(PAIR["a"], "two", PAIR["a"])
    save_adapter("base", "nameless", None)
    for other in ("nameless", PAIR["b"]):
        assert plan_of({"experts": {"a": "one", "b": other}}).base.folder.name == "base"
    raymerge.merge({"experts": {"a": "one", "b": "two"}}, "out")
    raymerge.merge("out/recipe.yaml", "again")
    assert recipe_in("out")["base"] == "mean"
    assert_is_mean("again", ["one-folded", "two-folded"])
    with pytest.raises(RaymergeError, match=r"experts\.a: nameless is an adapter, and the `base"):
        plan_of({"experts": {"a": "nameless", "b": PAIR["b"]}})


def test_classifiers_with_no_base_keep_their_own_heads(text_job, tmp_path):
    raymerge.merge(text_job, tmp_path / "mean", overrides={"base": None, "method": "average"})
    raymerge.merge(text_job, tmp_path / "real", overrides={"method": "average"})
    ours, theirs = (load_file(tmp_path / x / "model/model.safetensors") for x in ("mean", "real"))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_a_job_with_no_base_is_refused_for_the_real_cause(base):
    save("stranger", AutoModelForCausalLM.from_config(base.config))
    with pytest.raises(RaymergeError, match=r"experts\.b: .*unrelated.*one parent") as refusal:
        plan_of({"experts": PAIR | {"b": "stranger"}})
    assert "`base`" not in str(refusal.value)
    with pytest.raises(RaymergeError, match=r"export\.lora: an adapter needs a base"):
        plan_of({"experts": PAIR, "export": {"lora": 2}})
    for folder, token in zip(PAIR.values(), ("<a>", "<b>"), strict=True):
        tokenizer = make_tokenizer(encoder=False)
        tokenizer.add_tokens([token])
        tokenizer.save_pretrained(folder)
    with pytest.raises(RaymergeError, match=r"gives id 27 to '<a>'"):
        plan_of({"experts": PAIR})


def test_a_search_around_the_mean_resumes_after_a_clean_and_its_recipe_gives_its_model(base):
    job = {"experts": PAIR, "tasks": [task_of(name, name) for name in PAIR], "polish": {"steps": 2}}
    job |= {"method": {"rounds": 1}, "search": {"trials": 2}, "engine": "transformers"}
    *_, verdict = check_job(load_job(job), "job", True, {})
    assert "fits" in verdict
    with ctrl_c_at("export"), pytest.raises(KeyboardInterrupt):
        raymerge.search(job, "out")
    take_inventory(Store(None).place, clean=True)
    for folder in PAIR.values():
        write_card(folder, "base")
    result = raymerge.search(job, "out")
    assert (result["anchor"], recipe_in("out")["base"]) == ("average", "mean")
    assert str(Store(None).place) not in Path("out/recipe.yaml").read_text()
    assert "the experts' mean stood in" in Path("out/model/README.md").read_text()
    raymerge.merge("out/recipe.yaml", "again")
    torch.testing.assert_close(weights_of(Path("again")), weights_of(Path("out")), atol=0, rtol=0)
    bare = {"tasks": [task_of(None, name) for name in PAIR], "engine": "transformers"}
    for scored in (job | {"base": "mean"}, bare):
        scores = raymerge.evaluate(scored, "out/model")["scores"]["model"]
        assert scores["test"]["mean"] == result["scores"]["merged"]["test"]["mean"]


@pytest.mark.parametrize(
    ("names", "written"),
    [
        (["run/checkpoint-*"], "mean"),
        (sorted(f"run/{step}" for step in STEPS), "mean"),
        (["base", *sorted(f"run/{step}" for step in STEPS)], "./base"),
    ],
)
def test_init_writes_a_job_that_averages_a_run(base, names, written):
    assert CliRunner().invoke(app, ["init", *names]).exit_code == 0
    job = yaml.safe_load(Path("job.yaml").read_text())
    assert (job["base"], job["experts"]) == (written, {"run": "./run/checkpoint-*"})
    raymerge.merge("job.yaml", "out")
    assert_is_mean("out", [f"run/{step}" for step in STEPS])


def test_init_with_no_base_writes_the_one_that_the_experts_name(base):
    for folder in PAIR.values():
        write_card(folder, "base")
    assert CliRunner().invoke(app, ["init", "--no-base", *PAIR.values()]).exit_code == 0
    job = yaml.safe_load(Path("job.yaml").read_text())
    assert (job["base"], len(job["experts"])) == ("./base", 2)

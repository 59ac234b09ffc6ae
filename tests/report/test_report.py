"""report.html, in a real browser, and the statistics behind it."""

import random
import re
import shutil
from statistics import fmean, stdev

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

import raymerge
from raymerge.config.job_file import load_job
from raymerge.config.method import parse_method
from raymerge.errors import RaymergeError
from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.report.charts import Axis
from raymerge.report.importance import influences
from raymerge.report.page import write_report
from raymerge.report.recovery import recovery
from raymerge.report.result import RESULT_FORMAT, search_summary, write_result
from raymerge.report.summary import loading_lines, show
from raymerge.report.trials import write_trials
from raymerge.report.uncertainty import errors, gain
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.selection import Choice
from raymerge.solvers.bmm.solver import BmmSpace
from tests.helpers import result_of, trials_of
from tests.suites import read_rows

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
ROWS, FIRST_RUNG = 400, 100


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    context, strays = browser.new_context(offline=True), []

    def visit(report, width=1000):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda each: each.url == report.as_uri() or strays.append(each.url))
        page.on("console", lambda each: strays.append(each.text))
        page.goto(report.as_uri())
        return page

    yield visit
    context.close()
    assert strays == []


def job_of(names):
    return load_job({"base": "b", "tasks": [{"name": n, "kind": "generation"} for n in names]}).job


def invented_run(out, tasks, merged_skill=0.9):
    """Marks from a seeded draw, in the product's own files. The last task loses 15 points."""
    rng, names = random.Random(0), [f"task {number}" for number in range(tasks)]
    job, journal = job_of(names), Journal(out / "journal.jsonl")
    objective, space = (
        Objective(job),
        BmmSpace(job.model_copy(update={"method": parse_method("bmm")}), True, 2),
    )
    hardness = {name: [rng.random() for _ in range(ROWS)] for name in names}

    def row_scores(skill, loss=0.0):
        skills = dict.fromkeys(names, skill) | {names[-1]: skill - loss}
        return {name: [int(x < skills[name]) for x in each] for name, each in hardness.items()}

    models = {"base": row_scores(0.5), "anchor": row_scores(0.7), "experts": row_scores(0.9)}
    models["merged"] = row_scores(merged_skill, 0.15)
    out.mkdir()
    journal.append("started", format=1, command="search")
    journal.append("anchor", scale=1, **RowMetrics(models["anchor"]).to_record(), objective=0.7)
    for number in range(20):
        point = {name: rng.uniform(0.7, 1.5) for name in space.dimensions}
        whole = row_scores(0.9 - abs(point["scale.0"] - 1.2) / 2)
        journal.append("suggested", trial=number, point=point, at=number, seconds=0.1)
        for rows in [slice(FIRST_RUNG), slice(FIRST_RUNG, None)][: 1 if number % 4 else 2]:
            part, costs = {name: each[rows] for name, each in whole.items()}, {"scoring_seconds": 1}
            fields = {"costs": costs, "engine_id": "a", "at": number}
            journal.append("rung", trial=number, **RowMetrics(part).to_record(), **fields)
        status = "stopped" if number % 4 else "completed"
        journal.append("ended", trial=number, status=status, at=number + 1)
    write_trials(out / "trials.csv", journal.ended, objective, names, space.dimensions)
    winner = Choice(None, RowMetrics(models["merged"]), journal.trials[4])
    result = {"format": RESULT_FORMAT, "test_scorings": 1, "statistics": {}, "seconds": {"Sums": 9}}
    result |= {"method": "bmm", "anchor": "tsv", "workers": {"count": 1}, "experts_merged": names}
    result |= {"objective": {"labels": True, "broken_floors": []}, "wall_seconds": 9}
    result["search"] = search_summary(journal, winner, space, objective)
    for key, summarise in {
        "scores": objective.summary,
        "errors": lambda each: errors(each, objective),
        "gains": lambda each: gain(models["merged"], each, objective),
    }.items():
        result[key] = {name: {"test": summarise(each)} for name, each in models.items()}
    write_result(out / "result.json", result)
    return out


def test_a_real_runs_page_gives_its_scores_in_order(visit, text_run):
    page, result = visit(text_run / "report.html"), result_of(text_run)
    assert [each.split()[:2] for each in page.locator("h2").all_inner_texts()] == [
        ["Did", "the"], ["What", "did"], ["What", "changed?"], ["Was", "the"], ["Where", "did"],
    ]  # fmt: skip
    for model in ("base", "anchor", "merged", "experts"):
        row = page.locator("#merge tbody tr", has_text=model.title()).inner_text()
        assert f"{100 * result['scores'][model]['test']['mean']:.1f} ± " in row
    base, merged, expert = (
        result["scores"][model]["test"]["tasks"]["low"] for model in ("base", "merged", "experts")
    )
    line = page.locator("#tasks tbody tr", has_text="low").first.inner_text()
    shown = int(re.search(r"(-?\d+)%", line)[1])
    # Either way of rounding a half is right.
    assert shown == pytest.approx(100 * (merged - base) / (expert - base), abs=0.501)
    stopped = [each for each in trials_of(text_run) if each["status"] == "stopped"]
    saved = page.locator("#saved").inner_text()
    assert f"stopped {len(stopped)} of 12" in saved
    assert f"left {sum(192 - int(each['rows']) for each in stopped):,} of 2,304 rows" in saved
    folded = page.locator("details").first
    assert not folded.locator("table").is_visible()
    folded.locator("summary").click()
    assert folded.locator("tbody tr").count() == 3
    assert folded.locator("table").is_visible()


def test_a_runs_last_lines_load_its_model(text_run):
    names = {}
    exec("\n".join(loading_lines(result_of(text_run), text_run)), names)
    assert set(names["model"].config.id2label.values()) == {"low", "high"}


@pytest.mark.parametrize("width", [380, 1000])
@pytest.mark.parametrize("tasks", [2, 20])
def test_the_page_fits_and_puts_the_worst_task_first(visit, tmp_path, tasks, width):
    page = visit(write_report(invented_run(tmp_path / "run", tasks)), width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    rows = page.locator("#tasks tbody tr")
    assert rows.count() == tasks
    assert rows.first.locator("th").inner_text() == f"task {tasks - 1}"
    assert f"1 of {tasks} tasks lost more than the noise" in page.locator("#tasks").inner_text()
    assert "moved with scale.0 by" in page.locator("#mattered").inner_text()
    dots = page.locator("#search figure").first.locator("circle").all()
    frame = page.locator("#search figure").first.bounding_box()
    across = [dot.bounding_box()["x"] for dot in dots]
    assert len(across) == 5
    assert [frame["x"], *across, frame["x"] + frame["width"]] == sorted(
        [frame["x"], *across, frame["x"] + frame["width"]]
    )


@pytest.mark.parametrize(
    ("skill", "merge", "search"),
    [
        (1.0, "Yes.", "Yes."),
        (0.78, "In part.", "within the noise"),
        (0.58, "Not shown.", "No."),
        (0.3, "No.", "No."),
    ],
)
def test_the_verdicts_follow_the_scores(visit, tmp_path, skill, merge, search):
    page = visit(write_report(invented_run(tmp_path / "run", 2, skill)))
    assert page.locator("#merge .verdict").inner_text().startswith(merge)
    assert search in page.locator("#search .verdict strong").inner_text()


def test_a_run_with_no_trials_gives_no_verdict_on_a_search(text_job, tmp_path):
    keys = {"method": {"rounds": 1}, "polish": False, "resources.workers": 1}
    raymerge.search(text_job, tmp_path / "none", overrides=keys | {"search.trials": 0})
    assert "Was the solve worth it?" in (tmp_path / "none/report.html").read_text()
    assert "Was the search worth it?" in write_report(invented_run(tmp_path / "20", 2)).read_text()


def verdicts(out, merged, experts, validated="ab", split="test"):
    """Of two tasks with these marks, over a base that gets none right."""
    result, objective = result_of(invented_run(out, 2)), Objective(job_of("ab"))
    models = {"merged": merged, "experts": experts, "base": [0] * len(merged)}
    models["anchor"] = models["base"]

    def by_split(summarise, name):
        tasks = {"validation": validated, split: "ab"}
        return {
            s: summarise(*(dict.fromkeys(each, models[x]) for x in name))
            for s, each in tasks.items()
        }

    result["scores"] = {x: by_split(objective.summary, [x]) for x in models}
    result["errors"] = {x: by_split(lambda each: errors(each, objective), [x]) for x in models}
    result["gains"] = {
        x: by_split(lambda *two: gain(*two, objective), ["merged", x]) for x in models
    }
    names = ["merged", "experts", "base"]
    result["recovery"] = by_split(lambda *three: recovery(*three, objective), names)
    write_result(out / "result.json", result)
    return " ".join(re.findall(r'<p class="verdict.*?</p>', write_report(out).read_text(), re.S))


def test_a_verdict_claims_only_what_its_interval_supports(tmp_path):
    merged, experts = [1] * 4 + [0] * 12, [0] * 2 + [1] * 7 + [0] * 7
    few = verdicts(tmp_path / "few", merged, experts)
    # 18.75 points behind on each of two tasks, with a paired error of 16.2 on each.
    assert "but may be as much as 41.2 points" in few
    assert "none is ruled out" in few
    assert "Yes. The merged" not in few
    many = verdicts(tmp_path / "many", experts * 30, experts * 30, validated="a")
    assert "Yes. The merged model beats the base, and is within 2 points" in many
    assert "No task lost more than 2 points" in many
    assert "no say in any choice: b." in many
    chosen = verdicts(tmp_path / "chosen", experts * 30, experts * 30, split="validation")
    assert "was chosen on these rows" in chosen
    assert "verdict good" not in chosen


def test_recovery_is_the_share_of_a_clear_lead_over_the_base():
    def right(count):
        return [1] * count + [0] * (200 - count)

    merged = {"led": right(150), "level": right(90), "guard": right(0)}
    base = {"led": right(120), "level": right(100), "guard": right(200)}
    experts = {"led": right(160), "level": right(102)}
    found = recovery(merged, experts, base, Objective(job_of(merged)))
    assert found["tasks"] == {"led": pytest.approx(30 / 40), "level": None}
    assert found["mean"] == pytest.approx((30 - 10) / (40 + 2))
    assert recovery(merged, {}, base, Objective(job_of(merged))) == {}


def test_the_verdict_gives_the_share_of_the_experts_and_the_recovery(tmp_path):
    said = verdicts(tmp_path / "run", [1] * 60 + [0] * 40, [1] * 80 + [0] * 20)
    assert "75.0% of the experts&#39; score, and recovers 75.0% of their lead" in said


def test_names_stay_text(visit, tmp_path):
    name = "<img src=x>&amp;'\""
    page = visit(write_report(invented_run(tmp_path / name, 2)))
    assert page.locator("h1").inner_text() == name
    assert page.locator("img").count() == 0


def test_a_run_that_is_going_has_a_page(visit, tmp_path):
    out = invented_run(tmp_path / "run", 2)
    (out / "result.json").unlink()
    with (out / "journal.jsonl").open("a") as journal:
        journal.write('{"event": "sugg')
    text = visit(write_report(out)).locator("body").inner_text()
    assert "hasn't finished" in text
    assert "stopped 15 of 20" in text


def test_a_folder_with_no_run_or_a_newer_one_is_refused(tmp_path):
    with pytest.raises(RaymergeError, match="holds no run"):
        write_report(tmp_path)
    out = invented_run(tmp_path / "run", 2)
    (out / "result.json").write_text('{"format": 2}')
    with pytest.raises(RaymergeError, match="Upgrade raymerge"):
        write_report(out)


def test_errors_are_the_spread_over_new_rows():
    rng, objective = random.Random(0), Objective(job_of("ab"))

    def draw():
        first = {task: [int(rng.random() < 0.8) for _ in range(200)] for task in "ab"}
        second = {task: [x ^ (rng.random() < 0.15) for x in each] for task, each in first.items()}
        return objective.mean(first), errors(first, objective), gain(first, second, objective)

    means, stated, gains = zip(*(draw() for _ in range(400)), strict=True)
    assert fmean(each["mean"] for each in stated) == pytest.approx(stdev(means), rel=0.1)
    spread = stdev(gain["value"] for gain in gains)
    assert fmean(gain["error"] for gain in gains) == pytest.approx(spread, rel=0.1)
    assert errors({"a": [1] * 10}, objective)["mean"] > 0.05


def test_noise_seldom_makes_a_hyperparameter_matter():
    def finds_one(rng):
        points = [{f"x{at}": rng.random() for at in range(15)} for _ in range(24)]
        trials = [Trial(0, point, rungs=[RowMetrics({"a": [rng.random()]})]) for point in points]
        return any(each.is_clear for each in influences(trials))

    assert sum(finds_one(random.Random(seed)) for seed in range(60)) <= 7


@given(st.lists(st.floats(-1e4, 1e4).map(lambda x: round(x, 4)), min_size=1), st.booleans())
def test_an_axis_holds_its_values_and_some_ticks(values, may_be_log):
    axis = Axis.around(values, may_be_log)
    assert 1 <= len(axis.ticks()) <= 7
    assert all(0 <= axis.at(each) <= 100 for each in [*values, *axis.ticks()])


def test_the_models_on_the_way_take_a_sample_of_the_test_rows(text_job, tmp_path, capsys):
    keys = {"method": {"rounds": 1}, "polish": {"steps": 2, "keep": "always"}}
    whole, sampled = (
        raymerge.merge(text_job, tmp_path / str(x), overrides=keys | {"report.sample": x})
        for x in (0, 8)
    )
    for name in ("merged", "experts", "base"):
        assert sampled["scores"][name] == whole["scores"][name]
    lines = [x for x in read_rows(tmp_path / "8/replies.jsonl") if "anchor" in x["models"]]
    assert len(lines) == sum(sampled["scores"]["anchor"]["test"]["rows"].values()) == 24
    gains = [x["models"]["merged"]["score"] - x["models"]["anchor"]["score"] for x in lines]
    assert sampled["gains"]["anchor"]["test"]["value"] == pytest.approx(sum(gains) / 24)
    show(whole)
    assert "a sample" not in capsys.readouterr().out
    show(sampled)
    for said in (capsys.readouterr().out, (tmp_path / "8/report.html").read_text()):
        assert "* Scored on a sample of 24 of the" in said
        assert "anchor*" in said.lower()
        assert "merged*" not in said.lower()
    log = (tmp_path / "0/run.log").read_text()
    assert log.index("The model is ready in") < log.index("Final scores")


def test_with_no_test_rows_the_replies_are_those_that_were_scored(generation_job, tmp_path):
    tasks = [task | {"test": None} for task in yaml.safe_load(generation_job.read_text())["tasks"]]
    keys = {"tasks": tasks, "method": {"rounds": 1}, "polish": {"steps": 2, "keep": "always"}}
    keys |= {"search": {"trials": 0, "first_rung": 2}, "store": str(tmp_path / "store")}
    keys |= {"engine": "transformers", "resources.workers": 1}
    result = raymerge.search(generation_job, tmp_path / "run", overrides=keys)
    assert "Final scores" not in (tmp_path / "run/run.log").read_text()
    lines = read_rows(tmp_path / "run/replies.jsonl")
    for task, score in result["scores"]["merged"]["validation"]["tasks"].items():
        own = (x["models"]["merged"]["score"] for x in lines if x["task"] == task)
        assert fmean(own) == pytest.approx(score)

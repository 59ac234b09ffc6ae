"""The command itself, in processes of its own."""

import ipaddress
import json
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
import ray

from raymerge.cli.demo.data import TASKS, generate
from raymerge.cli.demo.preparation import prepare_demo
from raymerge.errors import RaymergeError
from raymerge.searching.journal import Journal
from tests.helpers import COMMAND, run


def test_an_error_goes_to_standard_error_and_writes_nothing(text_job, tmp_path):
    finished = run("search", text_job, "--out", tmp_path / "run", "--set", "serch.trials=3")
    assert finished.returncode == 1
    assert finished.stdout == ""
    assert finished.stderr.startswith("error: ")
    assert "Did you mean 'search'?" in finished.stderr
    assert not (tmp_path / "run").exists()


def test_check_estimates_memory_disk_and_time_in_an_ascii_locale(text_job):
    finished = run("check", text_job, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert finished.returncode == 0, finished.stderr
    for part in ("ready to search", "64 validation and 48 test rows", "Memory:", "Disk:", "Time:"):
        assert part in finished.stdout


def addresses_of(process):
    found = set()
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            for connection in member.net_connections():
                ends = [end for end in (connection.laddr, connection.raddr) if end]
                found |= {ipaddress.ip_address(end.ip) for end in ends}
    return found


@pytest.mark.parametrize("suite", ["text_job", "generation_job"])
def test_a_local_search_stays_on_loopback_and_ctrl_c_ends_it_cleanly(suite, request, tmp_path):
    job, out = request.getfixturevalue(suite), tmp_path / "run"
    flags = ["--out", str(out), "--set", "search.trials=5000", "--set", "method.anchor.scale=1"]
    # Ray leaves settings in the environment of the process that starts it.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    with (tmp_path / "log").open("w") as log:
        process = psutil.Popen(
            [*COMMAND, "search", str(job), *flags],
            stderr=log,
            env=environment,
            # A shell's background job ignores Ctrl-C, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    request.addfinalizer(lambda: process.poll() is None and process.terminate())
    addresses, deadline = set(), time.monotonic() + 900
    try:
        while not (out / "trials.csv").exists() or (out / "trials.csv").read_text().count("\n") < 4:
            assert process.poll() is None, (tmp_path / "log").read_text()
            assert time.monotonic() < deadline
            addresses |= addresses_of(process)
            time.sleep(1)
        family = process.children(recursive=True)
        (head,) = [child for child in family if child.name() == "gcs_server"]
        assert os.path.exists(os.path.join(head.environ()["HOME"], "ray_bootstrap_config.yaml"))
        workers = [each for each in family if each.is_running() and each.name().startswith("ray::")]
        assert {worker.nice() for worker in workers} == {process.nice()}
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(timeout=120)
    assert addresses
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses), addresses
    assert process.returncode == 130
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert not (out / "model").exists()
    assert len(Journal(out / "journal.jsonl").ended) >= 3
    _, alive = psutil.wait_procs(family, timeout=60)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_a_command_joins_the_cluster_that_ray_address_names(cluster, text_job):
    """RAY_ADDRESS is how `ray job submit` hands its cluster to a program."""
    environment = os.environ | {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    jobs_before = len(ray._private.state.jobs())
    finished = run(
        "eval", text_job, "--model", text_job.parent / "experts/low", "--json", env=environment
    )
    assert finished.returncode == 0, finished.stderr
    assert len(ray._private.state.jobs()) == jobs_before + 1
    tasks = json.loads(finished.stdout)["scores"]["model"]["test"]["tasks"]
    assert tasks["low"] > 0.9 > tasks["third"]


def test_verbose_lines_and_vllms_own_stay_out_of_the_json(generation_job):
    model, flags = generation_job.parent / "experts/first", ["--set=engine=vllm", "--verbose"]
    finished = run("eval", generation_job, "--model", model, "--json", *flags)
    assert json.loads(finished.stdout)["engine"] == "vllm"
    assert "Starting the vllm engine." in finished.stderr
    assert "Workers: this process" in finished.stderr


def test_warnings_in_the_commands_own_process_go_to_the_log(generation_job, tmp_path):
    (tmp_path / "own.py").write_text(
        "import warnings\n"
        "def score(*_, **__):\n"
        "    warnings.warn('An old call.', FutureWarning)\n"
        "    return 1.0\n"
    )
    scorer = f"tasks.0.scorer={{name: python, function: '{tmp_path}/own.py:score'}}"
    flags = [f"--set={x}" for x in (scorer, "engine=transformers", "method=average")]
    finished = run("merge", generation_job, "--out", tmp_path / "run", *flags)
    assert finished.returncode == 0, finished.stderr
    assert "An old call." not in finished.stderr
    assert "FutureWarning: An old call." in (tmp_path / "run/run.log").read_text()


def test_workers_have_the_real_home(cluster):
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]


@pytest.mark.parametrize("task", TASKS)
def test_the_demos_rows_are_seeded_and_distinct(task):
    rows = generate(task, 2000)
    assert rows == generate(task, 2000)
    assert len({row["text"] for row in rows}) == 2000


def test_the_demo_leaves_other_files_alone(tmp_path):
    (tmp_path / "job.yaml").write_text("base: mine\n")
    with pytest.raises(RaymergeError, match="holds other files"):
        prepare_demo(tmp_path)

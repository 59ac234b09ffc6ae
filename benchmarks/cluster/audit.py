"""What must hold of a search however it was disturbed. Each function raises if it doesn't."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.cluster.nodes import Cluster, wait_for
from raymerge.searching.journal import Journal
from raymerge.storage.output.appending import read_whole
from raymerge.storage.output.folder import JOURNAL
from raymerge.storage.paths import read_bytes
from raymerge.storage.remote.bucket import BucketPath, StoragePath


def records_of(out: StoragePath) -> list[dict[str, Any]]:
    whole, _, _ = read_whole(out / JOURNAL).rpartition(b"\n")
    return list(map(json.loads, whole.splitlines()))


def count_of(event: str, out: StoragePath) -> int:
    return sum(record["event"] == event for record in records_of(out))


def result_of(out: StoragePath) -> dict[str, Any]:
    return dict(json.loads(read_bytes(out / "result.json") or b"{}"))


def require_success(cluster: Cluster, job: str) -> str:
    """Gives its log."""
    status, log = wait_for(lambda: cluster.status(job), "The job's end", 3600), cluster.log(job)
    assert status == "SUCCEEDED", log
    return log


def require_each_trial_once(out: StoragePath, trials: int, earlier: Iterable[bytes] = ()) -> None:
    """`earlier` has the journal as it was at other times."""
    final, records = read_whole(out / JOURNAL), records_of(out)
    assert all(map(final.startswith, earlier)), "a record was lost"
    for event in ("suggested", "ended"):
        numbers = Counter(record["trial"] for record in records if record["event"] == event)
        assert numbers == Counter(range(trials)), f"{event}: {numbers}"
    whole = result_of(out)["scores"]["merged"]["validation"]["rows"]
    sizes: dict[int, dict[str, int]] = {}
    for trial in Journal(out / JOURNAL).trials.values():
        rows = {task: len(row_scores) for task, row_scores in trial.row_scores.items()}
        assert trial.status in ("completed", "stopped"), trial.error
        assert (rows == whole) == (trial.status == "completed"), f"trial {trial.number}: {rows}"
        assert rows == sizes.setdefault(len(trial.rungs), rows), f"trial {trial.number}: {rows}"
    table = csv.DictReader(io.StringIO((read_bytes(out / "trials.csv") or b"").decode()))
    assert [int(row["trial"]) for row in table] == list(range(trials))


def require_true_scores(
    cluster: Cluster, job: Path, out: StoragePath, flags: Sequence[str]
) -> None:
    command = ["raymerge", "eval", str(job), f"--model={out / 'model'}", "--json", *flags]
    log = require_success(cluster, cluster.submit(None, *command))
    scored, _ = json.JSONDecoder().raw_decode(log[log.index("{\n") :])
    assert scored["scores"]["model"] == result_of(out)["scores"]["merged"]


def require_no_secrets(cluster: Cluster, out: BucketPath) -> None:
    secrets = [cluster.token, cluster.environment()["AWS_SECRET_ACCESS_KEY"]]
    logs = [*cluster.folder.glob("*.log"), *cluster.folder.glob("ray/session_2*/logs/**/*")]
    files: list[StoragePath] = [path for path in logs if path.is_file()]
    files += [out / name for name in out.listing() if not name.endswith(".safetensors")]
    for file in files:
        content = read_bytes(file) or b""
        assert not any(secret.encode() in content for secret in secrets), file

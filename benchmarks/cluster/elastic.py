"""A search submitted as a job, with one node killed and two added during its trials.

python -m benchmarks.cluster.elastic ~/.cache/raymerge-benchmarks/text20.yaml --set rows.test=100
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cluster import audit
from benchmarks.cluster.nodes import Cluster, wait_for
from benchmarks.cluster.s3_server import BUCKET, s3_server
from raymerge.storage.remote.bucket import BucketPath, StoragePath


def search_while_nodes_change(
    cluster: Cluster,
    job: Path,
    out: StoragePath,
    trials: int,
    flags: Sequence[str],
    adds_a_third: bool,
) -> None:
    """The cluster starts with no workers. Its first holds the only layers when it is killed."""

    def engines() -> list[str]:
        assert not cluster.status(submission), cluster.log(submission)
        return [each["engine_id"] for each in audit.records_of(out) if each["event"] == "rung"]

    command = ["raymerge", "search", str(job), f"--out={out}", *flags]
    submission = cluster.submit(None, *command, f"--set=search.trials={trials}")
    first = cluster.add_worker()
    wait_for(engines, "The first result", 3600)
    cluster.kill_worker(first)
    print(f"Killed the first node after {audit.count_of('ended', out)} trials.", flush=True)
    cluster.add_worker()
    wait_for(lambda: len(set(engines())) > 1, "A result from the second node")
    if adds_a_third:
        cluster.add_worker()
    print(audit.require_success(cluster, submission))
    audit.require_each_trial_once(out, trials)


def main() -> None:
    parser = argparse.ArgumentParser(description="Submit a search, and change its nodes.")
    parser.add_argument("job", type=Path)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    job, flags = options.job.resolve(), [f"--set={each}" for each in options.set]
    out, started = BucketPath(BUCKET, "elastic"), time.monotonic()
    with s3_server() as variables, Cluster(variables, [job.parent]) as cluster:
        cluster.start_head()
        search_while_nodes_change(cluster, job, out, options.trials, flags, adds_a_third=True)
        print(f"The search took {time.monotonic() - started:.0f} s.")
        result = audit.result_of(out)
        print(f"Trials ran on {result['search']['engines_started']} actors.")
        print({name: each["test"].get("mean") for name, each in result["scores"].items()})
        audit.require_true_scores(cluster, job, out, flags)
        audit.require_no_secrets(cluster, out)
    print("Every check passed.")


if __name__ == "__main__":
    main()

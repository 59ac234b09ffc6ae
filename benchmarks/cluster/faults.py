"""A submitted search whose workers, nodes, driver and head are killed, at seeded points.

python -m benchmarks.cluster.faults JOB --kills 30
"""

import argparse
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.cluster import audit
from benchmarks.cluster.nodes import Cluster, wait_for
from benchmarks.cluster.s3_server import BUCKET, s3_server
from raymerge.storage.output.appending import read_whole
from raymerge.storage.output.folder import JOURNAL
from raymerge.storage.remote.bucket import BucketPath

STAGES = ("statistics", "anchor", "rounds", "trials", "polish", "export")
#: Each kill takes the next of these, after a seeded shuffle.
VICTIMS = (
    "actor",
    "node",
    "SIGKILL",
    "head",
    "actor",
    "node",
    "SIGTERM",
    "actor",
    "node",
    "SIGINT",
)


class FaultRun:
    def __init__(
        self, cluster: Cluster, job: Path, out: BucketPath, trials: int, seed: int
    ) -> None:
        self._cluster, self._job, self._out, self._trials = cluster, job, out, trials
        self._rng, self._submission = random.Random(seed), ""
        self._command = "search"
        self._flags = ["--set=method=two-sided", f"--set=search.trials={trials}"]
        self._journals: list[bytes] = []
        #: The stage that the run was really in, and the victim.
        self.kills: list[tuple[str, str]] = []

    def run(self, stages: Sequence[str], victims: Sequence[str]) -> None:
        self._start_cluster()
        self._submit()
        for stage, victim in zip(stages, victims, strict=True):
            self._await(stage)
            self._kill(victim)
        audit.require_success(self._cluster, self._submission)
        audit.require_each_trial_once(self._out, self._trials, self._journals)
        audit.require_true_scores(self._cluster, self._job, self._out, [])
        audit.require_no_secrets(self._cluster, self._out)

    def _await(self, stage: str) -> None:
        """And, among the trials, some more of them, so that each kill finds others running."""
        wanted = audit.count_of("rung", self._out) + self._rng.randint(2, 6)

        def is_there() -> bool:
            if status := self._cluster.status(self._submission):
                assert status == "SUCCEEDED", self._cluster.log(self._submission)
                # It ended with kills to spare, which a second export will take.
                self._submit()
            now = self._stage()
            is_late = STAGES.index(now) >= STAGES.index(stage) and bool(self._busy_workers())
            return is_late and (now != "trials" or audit.count_of("rung", self._out) >= wanted)

        wait_for(is_there, f"The stage '{stage}'")

    def _stage(self) -> str:
        events = Counter(record["event"] for record in audit.records_of(self._out))
        store = self._out / "store" / "v1"
        if events["ended"] == self._trials:
            return "export" if (store / "polished").exists() else "polish"
        if events["suggested"] or events["anchor"]:
            return "trials" if events["suggested"] else "rounds"
        return "anchor" if (store / "anchors").exists() else "statistics"

    def _kill(self, victim: str) -> None:
        cluster = self._cluster
        self._journals.append(read_whole(self._out / JOURNAL))
        self.kills.append((self._stage(), victim))
        print("Kill {}: {}, {}".format(len(self.kills), *self.kills[-1]), flush=True)
        if victim == "actor":
            with suppress(psutil.NoSuchProcess):
                self._rng.choice(wait_for(self._busy_workers, "A worker's start")).kill()
        elif victim == "node":
            cluster.kill_worker(self._rng.choice(cluster.workers))
            cluster.add_worker()
        elif victim == "head":
            cluster.kill_all()
            self._start_cluster()
            self._submit()
        else:
            for driver in cluster.processes(f"/raymerge {self._command}"):
                driver.send_signal(getattr(signal, victim))
            wait_for(lambda: cluster.status(self._submission), "The driver's end", 120)
            self._submit()

    def _busy_workers(self) -> list[psutil.Process]:
        return self._cluster.processes("ray::Host")

    def _start_cluster(self) -> None:
        # A shell's background job ignores it, and so would every process of the cluster.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._cluster.start_head()
        self._cluster.add_worker()
        self._cluster.add_worker()

    def _submit(self) -> None:
        command = ["raymerge", self._command, self._job.name, f"--out={self._out}", *self._flags]
        self._submission = self._cluster.submit(self._job.parent, *command)


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill parts of a search, and check its result.")
    parser.add_argument("job", type=Path, help="A job whose files lie under its own folder.")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    job, rng, started = options.job.resolve(), random.Random(options.seed), time.monotonic()
    # The trials get twice the kills of any other stage.
    shares = [*STAGES, "trials"]
    stages = sorted((shares[n % len(shares)] for n in range(options.kills)), key=STAGES.index)
    victims = [VICTIMS[n % len(VICTIMS)] for n in range(options.kills)]
    rng.shuffle(victims)
    with s3_server() as variables, Cluster(variables, [job.parent]) as cluster:
        run = FaultRun(cluster, job, BucketPath(BUCKET, "faults"), options.trials, options.seed)
        run.run(stages, victims)
    print("By stage:", dict(Counter(stage for stage, _ in run.kills)))
    print("By victim:", dict(Counter(victim for _, victim in run.kills)))
    print(f"Every check passed, in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()

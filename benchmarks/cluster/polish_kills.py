"""A submitted merge whose workers, nodes and driver are killed during its polish.

python -m benchmarks.cluster.polish_kills JOB --kills 10
"""

import argparse
import re
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.cluster import audit
from benchmarks.cluster.faults import VICTIMS, FaultRun
from benchmarks.cluster.nodes import Cluster, wait_for
from benchmarks.cluster.s3_server import BUCKET, s3_server
from raymerge.storage.remote.bucket import BucketPath


class PolishFaultRun(FaultRun):
    def run_polish(self, kills: int, steps: int) -> None:
        self._command = "merge"
        self._flags = [
            "--set=method={name: two-sided, rounds: 1, anchor: average}",
            # Of low rank, so that the group spans both nodes.
            f"--set=polish={{steps: {steps}, rank: 4, keep: always}}",
            "--set=resources.checkpoint_every=1",
        ]
        self._start_cluster()
        self._submit()
        resumed = 0
        for victim in islice(cycle(VICTIMS), kills):
            saved, resumed = self._kill_past(resumed, victim)
            print(f"  Step {saved} was saved, and it went on from step {resumed}.", flush=True)
            assert resumed >= saved
        audit.require_success(self._cluster, self._submission)
        audit.require_true_scores(self._cluster, self._job, self._out, [])

    def _kill_past(self, step: int, victim: str) -> tuple[int, int]:
        """Kill after a later checkpoint. Returns its step, and the step that the polish resumes."""
        saved = wait_for(lambda: self._saved() > step and self._saved(), "A checkpoint")
        earlier = {self._submission: len(self._resumptions())}
        self._kill(victim)
        found = wait_for(
            lambda: self._resumptions()[earlier.get(self._submission, 0) :], "The resumption"
        )
        return saved, found[0]

    def _saved(self) -> int:
        """Return the earliest step that both workers have saved, since a later may be half done."""
        names = " ".join((self._out / "store/v1/polish-checkpoints").listing())
        steps = sorted(set(map(int, re.findall(r"step-(\d+)-part-1-of-2", names))))
        assert not self._cluster.status(self._submission), "It ended. Raise --steps."
        recorded = (self._out / "store/v1/steps").listing()
        return steps[0] if steps and len(recorded) > 1 else 0

    def _resumptions(self) -> list[int]:
        said = self._cluster.log(self._submission)
        return list(map(int, re.findall(r"polish goes on from step (\d+)", said)))

    def _stage(self) -> str:
        return "polish"


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill parts of a polish, and see it resume.")
    parser.add_argument("job", type=Path, help="A job whose files lie under its own folder.")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    job, started = options.job.resolve(), time.monotonic()
    with s3_server() as variables, Cluster(variables, [job.parent]) as cluster:
        run = PolishFaultRun(cluster, job, BucketPath(BUCKET, "polish"), trials=0, seed=0)
        run.run_polish(options.kills, options.steps)
    print(f"Every check passed, in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()

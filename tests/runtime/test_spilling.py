"""Real Ray on a disk that is 96% full: a small tmpfs, in a mount namespace of the test's own."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def probe():
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as disk:
        mount = 'mount -t tmpfs -o size=1400m small "$0" && exec "$@"'
        inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
        if not shutil.which("unshare") or subprocess.run([*inside, "true"]).returncode:
            pytest.skip("needs a mount namespace")

        def run(**variables):
            return subprocess.run(
                [*inside, sys.executable, "-m", "tests.spill_probe"],
                env={**os.environ, "RAY_TMPDIR": disk, **variables},
                cwd=Path(__file__).parents[2],
                stdout=subprocess.PIPE,
                text=True,
                check=True,
            ).stdout

        yield run


def test_our_own_ray_reads_spilled_layers_from_a_nearly_full_disk(probe):
    assert "read [1, 2]" in probe(PATIENCE="60")


def test_a_ray_that_keeps_its_disk_limit_gives_the_cause_and_does_not_hang(probe):
    assert "is 95% full. Free some" in probe(PATIENCE="10", RAY_local_fs_capacity_threshold="0.95")

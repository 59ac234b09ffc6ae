"""Running generated code in a process of its own, which `confined.py` shuts in."""

import json
import math
import os
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from raymerge.errors import RaymergeError
from raymerge.tasks.scorers.libraries import require

_SCRIPT = Path(__file__).with_name("confined.py")
# The limit is on processor time, so that a busy machine fails no program. This one ends sleepers.
_WALL_FACTOR, _START_SECONDS = 4, 5
# No secret of the user's is passed on. Each thread of a maths library would take address space.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH")
_MAX_REPORT_BYTES = 4096


@dataclass(frozen=True)
class Sandbox:
    seconds: float
    memory_bytes: int

    def require_working(self) -> None:
        if sys.platform != "linux":
            raise RaymergeError("generated code is run only on Linux. Use a container.")
        require("pyseccomp")
        if not self.passes("import collections, math, re, typing"):
            raise RaymergeError("no program can run within these limits. Raise `memory_gb`.")

    def passes(self, program: str) -> bool:
        """Whether it runs to its end. An exit before then, with any status, is a failure."""
        started, ended = secrets.token_hex(8), secrets.token_hex(8)
        order = {
            "program": program,
            "seconds": math.ceil(self.seconds),
            "memory_bytes": self.memory_bytes,
            "started": started,
            "ended": ended,
            "path": list(filter(os.path.isabs, sys.path)),
        }
        report = self._run(json.dumps(order).encode())
        if started not in report:
            cause = report.strip().splitlines()[-1] if report.strip() else "it didn't start"
            raise RaymergeError(
                f"generated code can't be confined here ({cause}). Install libseccomp, and use "
                "a kernel with seccomp filters."
            )
        return ended in report

    def _run(self, order: bytes) -> str:
        inherited = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        with tempfile.TemporaryFile() as given:
            given.write(order)
            given.seek(0)
            with subprocess.Popen(
                [sys.executable, "-B", "-P", "-S", str(_SCRIPT)],
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=inherited | _ENVIRONMENT,
                cwd="/",
                start_new_session=True,
            ) as process:
                try:
                    process.wait(_WALL_FACTOR * self.seconds + _START_SECONDS)
                except subprocess.TimeoutExpired:
                    pass
                finally:
                    process.kill()
                assert process.stdout
                return process.stdout.read(_MAX_REPORT_BYTES).decode(errors="replace")

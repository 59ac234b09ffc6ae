"""The `raymerge` command, `init`, the mergekit import, the demo and `doctor`."""

import io
import sys

from raymerge.cli.commands import app
from raymerge.cli.termination import stopping_on_sigterm
from raymerge.errors import RaymergeError, without_secrets
from raymerge.report.logs import log_warnings
from raymerge.runtime.process import tune_process


def main() -> None:
    tune_process()
    log_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As standard error does, so that a task's name can't end a run in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with stopping_on_sigterm():
            app(prog_name="raymerge")
    except (RaymergeError, OSError) as error:
        print(f"error: {without_secrets(str(error))}", file=sys.stderr)
        sys.exit(1)

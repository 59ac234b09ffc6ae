"""The `raymerge` command, `init`, the mergekit import, the demo and `doctor`."""

import gc
import signal
import sys

from raymerge.cli.commands import app
from raymerge.errors import RaymergeError, without_secrets
from raymerge.runtime.process import tune_process


def main() -> None:
    # As for Ctrl-C, so that the output is left free for the next start.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    tune_process()
    try:
        app(prog_name="raymerge")
    except (RaymergeError, OSError) as error:
        print(f"error: {without_secrets(str(error))}", file=sys.stderr)
        sys.exit(1)
    finally:
        # Python's last collection, of all that torch has imported, would take a second.
        gc.freeze()

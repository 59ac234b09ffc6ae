"""One merge by mergekit, in its own environment: FOLDER METHOD OPTIONS ROWS OUT.

Prints the seconds from the checkpoints on disk to the merged weights on disk.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from mergekit.config import MergeConfiguration
from mergekit.merge import run_merge
from mergekit.options import MergeOptions


def main(folder: Path, method: str, options: dict[str, Any], out: str) -> None:
    torch.set_num_threads(1)
    experts = json.loads((folder / "experts.json").read_text())
    config = {
        "merge_method": method,
        "models": [{"model": str(folder / "experts" / expert)} for expert in experts],
        "parameters": {"weight": 1.0, **options},
        "dtype": "float32",
    } | ({} if method == "linear" else {"base_model": str(folder / "tower")})
    settings = MergeOptions(copy_tokenizer=False, quiet=True, write_model_card=False)
    # The first run pays for imports.
    for _ in range(2):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.process_time()
            run_merge(MergeConfiguration.model_validate(config), scratch, settings)
            seconds = time.process_time() - started
            shutil.copyfile(next(Path(scratch).glob("*.safetensors")), out)
    print(f"\n{seconds}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), sys.argv[5])

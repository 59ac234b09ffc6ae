"""Spills layers, nearly fills the small disk of Ray's temporary folder, and reads them back."""

import os
import shutil
from pathlib import Path

import numpy
import ray

from raymerge.errors import RaymergeError
from raymerge.runtime import shared_layers
from raymerge.runtime.session import ray_session

if __name__ == "__main__":
    disk = Path(os.environ["RAY_TMPDIR"])
    with ray_session(object_store_bytes=lambda: 80_000_000):
        references = [ray.put(numpy.full(42_000_000, value, "int8")) for value in (1, 2)]
        # The last object is spilled only when another is read, and needs the room for that now.
        ray.get(references[0])
        usage = shutil.disk_usage(disk)
        with (disk / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, usage.free - int(0.04 * usage.total))
        shared_layers.TIMEOUT_SECONDS = int(os.environ["PATIENCE"])
        layers = shared_layers.read_on_demand(references)
        try:
            # As in assembly, a layer is still held while the next is fetched.
            print("read", [int(layer.max()) for layer in layers])
        except RaymergeError as error:
            print(error)

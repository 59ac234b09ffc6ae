"""The driver's disk, served through the object store to the nodes that don't share it."""

import os
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymerge.errors import RaymergeError
from raymerge.storage.files import naming_a_full_disk, write_text
from raymerge.storage.paths import check_copies_again
from raymerge.storage.remote.driver import work_for
from raymerge.storage.remote.interface import Stamp, stamp_of
from raymerge.storage.remote.model_files import worth_sending

CHUNK_BYTES = 16 * 2**20
_CHUNKS_IN_FLIGHT, _THREADS = 4, 8


class _FileServer:
    """Serves the driver's files. It is stateless and idempotent, so Ray may restart it."""

    def stamp(self, path: Path) -> Stamp | None:
        return stamp_of(path)

    def model_files(self, folder: Path) -> dict[str, Stamp]:
        # A folder whose name begins with a number is one of sentence-transformers' modules.
        paths = (*folder.glob("*"), *folder.glob("[0-9]*_*/*"))
        names = worth_sending([path.relative_to(folder).as_posix() for path in paths])
        return {name: stamp for name in names if (stamp := stamp_of(folder / name))}

    def read(self, path: Path, offset: int, count: int) -> Any:
        return np.fromfile(path, np.uint8, count, offset=offset)

    def write(self, scratch: Path, offset: int, chunk: Any) -> None:
        with naming_a_full_disk(scratch.parent):
            scratch.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(scratch, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(offset)
                file.write(chunk)

    def commit(self, scratch: Path, path: Path) -> None:
        if scratch.exists():
            scratch.replace(path)


@dataclass(frozen=True)
class _DriverPath:
    server: Any
    path: Path

    def __str__(self) -> str:
        return f"driver:{self.path}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.parent)

    @property
    def name(self) -> str:
        return self.path.name

    def stamp(self) -> Stamp | None:
        found: Stamp | None = _answer(self.server.stamp.remote(self.path))
        return found

    def download(self, target: Path) -> None:
        size = stamp.size if (stamp := self.stamp()) else 0
        reads = (
            self.server.read.remote(self.path, offset, CHUNK_BYTES)
            for offset in range(0, max(size, 1), CHUNK_BYTES)
        )
        with target.open("wb") as file:
            file.writelines(_answers(reads))

    def upload(self, source: Path) -> None:
        scratch = self.path.with_name(f".{self.name}.{uuid.uuid4().hex}")
        writes = (
            self.server.write.remote(
                scratch, at, np.fromfile(source, np.uint8, CHUNK_BYTES, "", at)
            )
            for at in range(0, max(source.stat().st_size, 1), CHUNK_BYTES)
        )
        list(_answers(writes))
        _answer(self.server.commit.remote(scratch, self.path))


@dataclass(frozen=True)
class DriverFiles:
    """All that a worker needs to find the driver's files."""

    node: str
    server: Any
    #: A file that the driver made in the store's folder, for this start of the run alone.
    proof: Path
    shares_store: bool = False

    def path(self, path: Path) -> _DriverPath:
        return _DriverPath(self.server, path)

    def model_files(self, folder: Path) -> dict[str, Stamp]:
        return dict(_answer(self.server.model_files.remote(folder)))


def use_driver_files(driver_files: DriverFiles | None) -> None:
    check_copies_again()
    if driver_files is None or driver_files.node == ray.get_runtime_context().get_node_id():
        work_for(None)
    else:
        work_for(replace(driver_files, shares_store=driver_files.proof.exists()))


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


@contextmanager
def serving_files(store: Path) -> Iterator[DriverFiles]:
    proof = store / f".run-{uuid.uuid4().hex}"
    write_text(proof, "")
    server_class: Any = ray.remote(_FileServer)
    server = server_class.options(
        num_cpus=0,
        max_concurrency=_THREADS,
        max_restarts=-1,
        max_task_retries=-1,
        scheduling_strategy=on_this_node(),
    ).remote()
    try:
        yield DriverFiles(ray.get_runtime_context().get_node_id(), server, proof)
    finally:
        proof.unlink(missing_ok=True)
        ray.kill(server)


def _answers(calls: Iterator[Any]) -> Iterator[Any]:
    in_flight: deque[Any] = deque()
    for call in calls:
        in_flight.append(call)
        if len(in_flight) == _CHUNKS_IN_FLIGHT:
            yield _answer(in_flight.popleft())
    yield from map(_answer, in_flight)


def _answer(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RaymergeError | OSError):
            raise RaymergeError(f"On the driver's node: {error.cause}") from None
        raise

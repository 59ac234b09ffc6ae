"""Records which store entries each run uses, so that none is removed while that run lives."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass

from raymerge.errors import RaymergeError
from raymerge.storage import paths
from raymerge.storage.locks import locked, try_lock
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import LOCKS, Artifact, Store

RUNS, HOLD_FORMAT = "runs", 1


@dataclass(frozen=True)
class Use:
    """The store entries that a run has used since it was last started or resumed."""

    id: str
    out: str
    time: float
    #: As `KIND/KEY`. None until the run knows them, and it holds everything meanwhile.
    artifacts: frozenset[str] | None

    def holds(self, name: str) -> bool:
        return self.artifacts is None or name in self.artifacts


class Hold:
    def __init__(self, store: Store, out: object) -> None:
        self._store, self._out, self._id = store, str(out), uuid.uuid4().hex
        # A store in a bucket keeps some kinds on this machine.
        self._roots = list(dict.fromkeys([store.place, store.folder]))
        self._artifacts: set[str] | None = None

    def add(self, names: Iterable[str]) -> None:
        """Protect these entries from removal. Call this before checking that they exist."""
        self._artifacts = (self._artifacts or set()).union(names)
        self._write()

    def drop(self, artifacts: Iterable[Artifact]) -> None:
        """Remove those of these entries that no other live run holds."""
        with changing_holds(self._store.place):
            others = live_uses(self._store.place, but=self._id)
            for artifact in artifacts:
                if not any(use.holds(artifact.name) for use in others):
                    artifact.remove()

    @contextmanager
    def living(self) -> Iterator["Hold"]:
        with ExitStack() as stack:
            for root in self._roots:
                lock = root / RUNS / f"{self._id}.lock"
                with changing_holds(root):
                    stack.callback(_remove_quietly, lock)
                    stack.enter_context(locked(lock))
            try:
                yield self
            finally:
                # For the time of the last use. The run's own error is the one to see.
                with suppress(RaymergeError):
                    if self._artifacts:
                        self._write()

    def _write(self) -> None:
        record = {"format": HOLD_FORMAT, "out": self._out, "time": time.time()}
        content = json.dumps(record | {"entries": sorted(self._artifacts or ())}).encode()
        for root in self._roots:
            with changing_holds(root):
                paths.write_bytes(root / RUNS / f"{self._id}.json", content)


def changing_holds(root: StoragePath) -> AbstractContextManager[None]:
    """Lock the holds, so that no run claims an entry between a check and the entry's removal."""
    return locked(root / LOCKS / "holds")


def all_uses(root: StoragePath) -> list[Use]:
    return [_read(root, id_) for id_ in _ids(root, ".json")]


def live_uses(root: StoragePath, but: str | None = None) -> list[Use]:
    """Return the records of the runs that are still alive. Call this within `changing_holds`."""
    live = []
    for id_ in filter(lambda other: other != but, _ids(root, ".lock")):
        with try_lock(lock := root / RUNS / f"{id_}.lock") as has_ended:
            live += [] if has_ended else [_read(root, id_)]
        if has_ended:
            paths.remove(lock)
    return live


def _ids(root: StoragePath, suffix: str) -> list[str]:
    names = paths.files_under(root / RUNS)
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def _read(root: StoragePath, id_: str) -> Use:
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(paths.read_bytes(root / RUNS / f"{id_}.json") or b"")
        if record["format"] == HOLD_FORMAT:
            return Use(id_, record["out"], record["time"], frozenset(record["entries"]))
    return Use(id_, "", 0, None)


def _remove_quietly(lock: StoragePath) -> None:
    with suppress(RaymergeError):
        paths.remove(lock)

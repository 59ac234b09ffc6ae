"""Names the entries that one polish has in the store: its checkpoints and its model."""

from dataclasses import dataclass, replace
from typing import Any

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.storage import paths
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Artifact, Store, digest
from raymerge.storage.store.holds import Hold
from raymerge.training.distiller import Distiller
from raymerge.training.group import Step
from raymerge.training.schedule import Schedule
from raymerge.training.training_state import History, SavedStep


@dataclass(frozen=True)
class PolishEntries:
    store: Store
    hold: Hold
    #: All that decides the polish, but for revisions of its steps and an early stop.
    key: tuple[object, ...]

    @property
    def checkpoints(self) -> Artifact:
        return self.store.artifact(
            "polish-checkpoints", self.store.artifact("polished", *self.key).key
        )

    def model(self, schedule: Schedule) -> Artifact:
        """Return the model that a schedule ends with, which `store --clean` spares from now on."""
        artifact = model_entry(self.store, self.key, schedule)
        self.hold.add([artifact.name])
        return artifact

    def has(self, schedule: Schedule) -> bool:
        folder = self.model(schedule).folder
        is_there = paths.size_of(folder / paths.MODEL_MARK) is not None
        return is_there and Checkpoint(paths.readable_model(folder)).is_whole()

    def latest(self) -> SavedStep | None:
        if not (recorded := self.store.recall("steps", self.checkpoints.key)):
            return None
        saved = self._saved(recorded)
        return saved if all(map(self.checkpoints.has, saved.needed_files)) else None

    def note_saved(self, step: Step) -> None:
        earlier = self.latest()
        record = [step.done, step.workers, *step.revisions, *filter(None, [step.state])]
        self.store.remember("steps", self.checkpoints.key, record)
        for file in earlier.needed_files - self._saved(record).needed_files if earlier else ():
            self.checkpoints.remove(file)

    def _saved(self, record: list[Any]) -> SavedStep:
        step, parts, *rest = record
        revisions = tuple(tuple(each) for each in rest if not isinstance(each, dict))
        histories = (History.from_record(each) for each in rest if isinstance(each, dict))
        return SavedStep(self.checkpoints, step, parts, revisions, *histories)

    def resumable(self, schedule: Schedule, adopts: bool) -> SavedStep | None:
        """Return the latest checkpoint, if it lies on this schedule or one that it may adopt."""
        if not (latest := self.latest()):
            return None
        if adopts and not schedule.revisions:
            schedule = replace(schedule, revisions=latest.revisions)
        is_same = schedule.until(latest.step).revisions == latest.revisions
        return latest if is_same and latest.step <= schedule.last_step else None

    def slowed(self, distiller: Distiller) -> Distiller:
        """Return the distiller at any lower rate at which release 0.2.0 stored these entries."""
        factor = self.store.recall("steps", digest(self.checkpoints.key, "rate"))
        return replace(distiller, rate_factor=factor or distiller.rate_factor)


def model_entry(store: Store, key: tuple[object, ...], schedule: Schedule) -> Artifact:
    stop = [schedule.last_step] if schedule.last_step < schedule.total else []
    return store.artifact("polished", *key, *filter(None, [schedule.revisions]), *stop)


def model_folder(store: Store, key: tuple[object, ...], schedule: Schedule) -> StoragePath:
    return model_entry(store, key, schedule).folder

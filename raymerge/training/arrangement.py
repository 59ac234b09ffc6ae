"""Chooses how passes through a model use a device's memory, from the room that there is."""

from dataclasses import dataclass, replace
from enum import Enum

from raymerge.models.memory import FreeMemory
from raymerge.training.group import Group

# As multiples of the usual batch. The last leaves one row in each.
_BATCH_SHARES = (8, 4, 2, 1, 0.5, 0.25, 0.125, 0)
_NO_ROOM = FreeMemory(None, 0)


class Parallelism(Enum):
    REPLICAS = "a replica on each worker"
    RECOMPUTING = "a replica on each worker, and activation checkpointing"
    SHARDS = "a shard on each worker, and activation checkpointing"
    OFFLOADED = "each layer offloaded to one worker, and activation checkpointing"


@dataclass(frozen=True)
class Arrangement:
    way: Parallelism = Parallelism.REPLICAS
    #: The tokens of a batch, as a multiple of the usual number.
    batch_share: float = 1
    #: The bytes that the work needs of the device, and how many of them lie idle during a pass.
    working: float = 0
    idle: float = 0
    #: Where this worker keeps the layers that are offloaded to it, and what is left after that.
    for_layers: FreeMemory = _NO_ROOM
    spare: FreeMemory = _NO_ROOM

    def __str__(self) -> str:
        size = f"{self.batch_share:g} times the usual" if self.batch_share else "one row"
        return self.way.value + f", in batches of {size}" * (self.batch_share != 1)


@dataclass(frozen=True, kw_only=True)
class PassMemory:
    """The bytes that passes through a model take of a device, by how each can be made smaller."""

    #: The layers' weights, with their gradients if they are trained.
    layers: float
    #: What the device holds of sharded or offloaded layers. None if they can't be either.
    gathered: float | None
    #: What lies outside the layers, and whatever else always stays.
    rest: float
    #: What a usual batch takes, with and without checkpointing, and one row's share of that.
    batch: float
    recomputed_batch: float
    row_share: float
    #: What else a pass needs, whatever its batch.
    passing: float = 0
    #: What is needed between the passes, when no batch is there.
    between: float = 0
    #: What only plain replicas keep on the device during their passes.
    sums: float = 0
    #: The state of the whitened steps, which even replicas share out.
    whitening: float = 0
    trains_layers: bool = False
    #: With no backward pass, offloaded layers are worth fetching for larger batches than usual.
    most_batch_share: float = 1

    def arranged(self, group: Group) -> Arrangement:
        """Choose what fits every member of a group, and divide this member's memory by it."""
        chosen = self.choose(min(group.gather(group.room.device)), group.size)
        kept, spare = group.room.less(chosen.working).split(self.offloaded(chosen.way, group.size))
        return replace(chosen, for_layers=kept, spare=spare)

    def choose(self, room: float, workers: int) -> Arrangement:
        """Return the fastest arrangement that fits, or else the one that takes least."""
        last = Parallelism.RECOMPUTING
        if self.gathered is not None and (workers > 1 or not self.trains_layers):
            last = Parallelism.SHARDS if self.trains_layers else Parallelism.OFFLOADED
        tried: list[tuple[Parallelism, float]]
        tried = [(Parallelism.REPLICAS, 1), (Parallelism.RECOMPUTING, 1)]
        tried += [(last, share) for share in _BATCH_SHARES if share <= self.most_batch_share]
        options = [self._counted(*each, workers) for each in tried]
        fitting = (each for each in options if each.working <= room)
        return next(fitting, min(reversed(options), key=lambda each: each.working))

    def offloaded(self, way: Parallelism, workers: int) -> float:
        """Count the most that one worker keeps of the layers, on its device or elsewhere."""
        if way != Parallelism.OFFLOADED:
            return 0
        # The layers don't divide evenly among the workers.
        return min(self.layers, self.layers / workers + (self.gathered or 0))

    def _counted(self, way: Parallelism, batch_share: float, workers: int) -> Arrangement:
        is_plain, kept = way == Parallelism.REPLICAS, self.layers
        batch = self.batch if is_plain else self.recomputed_batch
        passing = self.passing + batch * max(batch_share, self.row_share) + self.sums * is_plain
        if way in (Parallelism.SHARDS, Parallelism.OFFLOADED):
            kept = self.layers / workers * (way == Parallelism.SHARDS)
            passing += self.gathered or 0
        working = kept + self.whitening / workers + self.rest + max(passing, self.between)
        return Arrangement(way, batch_share, working, max(self.between - passing, 0))

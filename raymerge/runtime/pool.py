"""A pool of Ray actors that start on demand, last until the run ends, and are replaced if lost."""

import logging
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from raymerge.runtime.host import Host, Placement
from raymerge.runtime.losses import MAX_DEATHS, Fault
from raymerge.runtime.sizing import Workers

log = logging.getLogger(__name__)
_SECONDS_FOR_LAST_LINES = 5


@dataclass(eq=False)
class Member:
    name: str
    actor: Any
    #: The reference to the assignment that it was last sent.
    assignment: Any = None
    #: The call that it must answer before it is ready for that assignment.
    probe: Any = None
    place: Placement = field(default_factory=Placement)
    is_lent: bool = False

    @property
    def has_started(self) -> bool:
        return bool(self.place.node)

    def log_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            log.debug("%s: %s", self.name.partition("/")[0], line)


class WorkerPool:
    def __init__(self) -> None:
        self._members: list[Member] = []
        self._shape: tuple[int, float] | None = None
        self._started = self._failed_starts = 0

    @property
    def probes(self) -> list[Any]:
        return [member.probe for member in self._members if member.probe]

    @property
    def are_all_lent(self) -> bool:
        return all(member.is_lent for member in self._members)

    def grow(self, count: int, workers: Workers) -> None:
        """Ask Ray for this many actors. Pending ones are the demand that its autoscaler sees."""
        if self._shape != (workers.cpus, workers.gpus):
            self.close()
            self._shape = workers.cpus, workers.gpus
        while len(self._members) < count:
            self._started += 1
            name = f"worker {self._started}/{uuid.uuid4().hex}"
            hosts: Any = ray.remote(num_cpus=workers.cpus, num_gpus=workers.gpus)(Host)
            self._members.append(Member(name, hosts.options(name=name).remote()))

    def trim(self, count: int) -> None:
        """Cancel the actors beyond this many that haven't started."""
        for member in [member for member in reversed(self._members) if not member.has_started]:
            if len(self._members) > count:
                self.drop(member)

    def elsewhere(self, busy: Iterable[Member]) -> list[Member]:
        """List the started actors on nodes that have none of the `busy` ones."""
        nodes = {member.place.node for member in busy}
        return [x for x in self._members if x.has_started and x.place.node not in nodes]

    def borrow(self, assignment: Any) -> Member | None:
        """Send the assignment to idle actors that lack it. Reserve and return one that is ready."""
        free = [member for member in self._members if not member.is_lent]
        for member in free:
            if member.probe is None and member.assignment != assignment:
                member.assignment, member.probe = assignment, member.actor.assign.remote(assignment)
        probes = {member.probe: member for member in free if member.probe}
        for answered in (
            ray.wait(list(probes), num_returns=len(probes), timeout=0)[0] if probes else ()
        ):
            self._settle(probes[answered])
        for member in self._members:
            if not (member.is_lent or member.probe) and member.assignment == assignment:
                member.is_lent = True
                return member
        return None

    def drop(self, member: Member, with_last_lines: bool = False) -> None:
        if with_last_lines:
            with suppress(RayError):
                lines = member.actor.lines.remote()
                member.log_lines(ray.get(lines, timeout=_SECONDS_FOR_LAST_LINES))
        if member in self._members:
            self._members.remove(member)
        ray.kill(member.actor)
        # Through these, a caller that still names the member would keep its node's layers alive.
        member.assignment = member.probe = None

    def close(self) -> None:
        for member in list(self._members):
            self.drop(member)

    def _settle(self, member: Member) -> None:
        probe, member.probe = member.probe, None
        try:
            lines, member.place = ray.get(probe)
            member.log_lines(lines)
            self._failed_starts = 0
        except RayError as error:
            fault, allowed = Fault.of(error), MAX_DEATHS * len(self._members)
            log.debug("%s is replaced: %s", member.name.partition("/")[0], fault.text)
            self.drop(member, with_last_lines=fault.was_raised)
            self._failed_starts += not fault.is_node_loss
            if self._failed_starts >= allowed:
                raise

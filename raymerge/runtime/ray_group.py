"""Runs a torch process group on Ray workers, and forms it again as workers come and go."""

import ipaddress
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
import torch
from ray.exceptions import RayError

from raymerge.errors import RaymergeError
from raymerge.models.memory import FreeMemory, one_more_setback
from raymerge.runtime.executor import GroupWork
from raymerge.runtime.host import Assignment
from raymerge.runtime.losses import MAX_DEATHS, Fault
from raymerge.runtime.pool import Member
from raymerge.runtime.process_group import Membership, joined, open_rendezvous
from raymerge.runtime.worker import Work, Worker
from raymerge.training.group import Group, Step

if TYPE_CHECKING:
    from raymerge.runtime.ray_executor import RayExecutor

log = logging.getLogger(__name__)

# A host that a node has room for may never start, if another job has taken that room.
_SECONDS_FOR_ANOTHER_HOST = 60
# After one member's failure, the others may wait for it for ever.
_SECONDS_FOR_THE_OTHERS = 10


class _GroupFailed(Exception):
    def __init__(self, errors: dict[Member, RayError], is_complete: bool) -> None:
        self.errors, self.is_complete = errors, is_complete


class RayGroup:
    def __init__(self, executor: "RayExecutor", limit: int, is_on_one_node: bool) -> None:
        self._executor, self._limit, self._is_on_one_node = executor, limit, is_on_one_node
        #: The hosts that are ready for the present assignment, members or not.
        self._ready: list[Member] = []
        self._deaths, self._setbacks, self._has_saved = 0, 0, False

    def run(self, begin: Callable[[], GroupWork]) -> Generator[Step, None, None]:
        executor, is_finished = self._executor, False
        while not is_finished:
            assignment = executor.assignment(partial(_as_member, begin()), Work.MODEL)
            assignment = replace(assignment, threads=executor.threads_for(self._expected()))
            sent = ray.put(assignment)
            try:
                members = self._assemble(sent)
                if not (self._has_saved and executor.give_back(members)):
                    is_finished = yield from self._lockstep(members, sent)
            except _GroupFailed as failure:
                self._recover(failure, assignment, sent)
            finally:
                for member in self._ready:
                    member.is_lent = False
                self._ready = []
                if ray.is_initialized():
                    executor.pool.trim(executor.present(Work.MODEL))

    def _expected(self) -> int:
        return min(self._limit, self._executor.present(Work.MODEL, self._is_on_one_node))

    def _choose(self, sent: Any) -> list[Member]:
        """Borrow the workers that are ready, and return the largest group with one for each GPU."""
        wanted = self._expected() if self._is_on_one_node else self._limit
        while member := self._executor.borrow(sent, Work.MODEL, wanted):
            self._ready.append(member)
        # One for each GPU: NCCL allows no more, and more would be no faster.
        hosts = {(x.place.node, x.place.gpus or x.name): x for x in self._ready}.values()
        counts = Counter(host.place.node for host in hosts)
        ranked = sorted(hosts, key=lambda x: (-counts[x.place.node], x.place.node))
        if self._is_on_one_node:
            ranked = ranked[: max(counts.values(), default=0)]
        return ranked[: self._limit]

    def _assemble(self, sent: Any) -> list[Member]:
        pool, seen, deadline = self._executor.pool, 0, math.inf
        while True:
            members = self._choose(sent)
            if len(self._ready) > seen:
                seen, deadline = len(self._ready), time.monotonic() + _SECONDS_FOR_ANOTHER_HOST
            is_full = len(members) >= self._expected() or pool.are_all_lent
            if members and (is_full or time.monotonic() > deadline):
                return members
            self._executor.on_wait()
            if pool.probes:
                ray.wait(pool.probes, timeout=1)

    def _lockstep(self, members: list[Member], sent: Any) -> Generator[Step, None, bool]:
        """Yield the first member's steps. Returns False at a checkpoint, to form another group."""
        log.debug("A group of %d.", len(members))
        memberships = self._memberships(members)
        while True:
            calls = [
                x.actor.step.remote(membership)
                for x, membership in zip(members, memberships, strict=True)
            ]
            if (step := self._results(members, calls)[0]) is None:
                return True
            yield step
            can_grow = len(self._choose(sent)) > len(members)
            if step.is_saved:
                self._deaths, self._has_saved = 0, True
                if can_grow or self._executor.idle_hosts(members):
                    return False

    def _memberships(self, members: list[Member]) -> list[Membership]:
        first, nodes = members[0], Counter(member.place.node for member in members)
        is_local = len(nodes) == 1 or ipaddress.ip_address(first.place.address).is_loopback
        address = None if is_local else first.place.address
        call = first.actor.call.remote(address, lambda _, given: open_rendezvous(given))
        (rendezvous,) = self._results([first], [call])
        memory = {node.id: node.memory for node in self._executor.nodes()}
        return [
            Membership(
                rank, len(members), rendezvous, "127.0.0.1" if is_local else place.address,
                memory.get(place.node, math.inf), nodes[place.node], self._setbacks,
            )
            for rank, place in enumerate(member.place for member in members)
        ]  # fmt: skip

    def _results(self, members: Sequence[Member], calls: Sequence[Any]) -> list[Any]:
        running = {lines: member for member, (lines, _) in zip(members, calls, strict=True)}
        results = dict(calls)
        errors: dict[Member, RayError] = {}
        deadline = math.inf
        try:
            while running and time.monotonic() < deadline:
                self._executor.on_wait()
                for lines in ray.wait(list(running), timeout=1)[0]:
                    member = running.pop(lines)
                    try:
                        # Both, since Ray prints the traceback of an error that was never fetched.
                        member.log_lines(ray.get([lines, results[lines]])[0])
                    except RayError as error:
                        errors[member] = error
                        # The others' answers can only tell a bug from the effect of a loss.
                        is_clear = _is_for_the_user(error) or _is_a_full_gpu(error)
                        wait = 0 if is_clear else _SECONDS_FOR_THE_OTHERS
                        deadline = min(deadline, time.monotonic() + wait)
        finally:
            # Every one, since a member that has answered can't leave a group that is broken.
            for member in members if (errors or running) and ray.is_initialized() else ():
                was_raised = member in errors and Fault.of(errors[member]).was_raised
                self._executor.pool.drop(member, with_last_lines=was_raised)
                self._ready.remove(member)
        if errors:
            raise _GroupFailed(errors, is_complete=not running)
        return ray.get(list(results.values()))

    def _recover(self, failure: _GroupFailed, assignment: Assignment, sent: Any) -> None:
        """Re-raise a failure of the work itself, or prepare to retry after losing a worker."""
        # A member's failure makes the others fail too, in their next exchange with it.
        errors = sorted(failure.errors.values(), key=_is_of_an_exchange)
        losses = [x for x in map(Fault.of, failure.errors.values()) if not x.was_raised]
        for error in filter(_is_for_the_user, errors):
            raise error
        for error in filter(_is_a_full_gpu, errors):
            self._setbacks = one_more_setback(self._setbacks, error)
            return
        self._deaths += not any(x.is_node_loss or x.lost_layer for x in losses)
        is_a_bug = not losses and (failure.is_complete or not _is_of_an_exchange(errors[0]))
        if is_a_bug or self._deaths >= MAX_DEATHS:
            raise errors[0]
        log.info("A worker was lost. A new group goes on from the last checkpoint.")
        for fault in losses:
            if fault.lost_layer:
                self._executor.recover(maker := self._assemble(sent)[0], fault, assignment)
                maker.is_lent = True
            else:
                log.debug("A call gave no result: %s", fault.text)


def _is_for_the_user(error: RayError) -> bool:
    return isinstance(getattr(error, "cause", None), RaymergeError)


def _is_a_full_gpu(error: RayError) -> bool:
    return isinstance(getattr(error, "cause", None), torch.OutOfMemoryError)


def _is_of_an_exchange(error: RayError) -> bool:
    cause = getattr(error, "cause", None)
    return any(word in f"{cause!r}".lower() for word in ("gloo", "nccl", "distnetwork"))


def _as_member(work: GroupWork, worker: Worker, membership: Membership) -> Iterator[Step]:
    worker.free()
    share = membership.node_bytes, membership.neighbours, membership.setbacks
    room = FreeMemory.measure(worker.settings.on_gpu, *share)
    with joined(membership, worker.device):
        yield from work(worker, Group(room, membership.rank, membership.size))

"""The teachers' notes, the two-sided rounds and the polish, on Ray."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import ray

from raymerge.assembly.assembler import Arrays, Assembler
from raymerge.assembly.candidate import Candidate
from raymerge.assembly.transfer import as_tensor
from raymerge.checkpoints.layout import Layer
from raymerge.cluster.answering import complete_answers
from raymerge.cluster.fleet import Fleet
from raymerge.cluster.pool import ActorPool
from raymerge.cluster.scorers import ScorerSetup
from raymerge.cluster.shared_layers import read_on_demand
from raymerge.cluster.tasks import Caller, TaskRunner
from raymerge.cluster.warm_pool import pool_of
from raymerge.polishing import Polisher
from raymerge.progress import Progress
from raymerge.statistics.factor_cache import FactorCache
from raymerge.statistics.store import Store
from raymerge.storage.bucket import Place
from raymerge.storage.places import writing_model
from raymerge.teaching.course import Course
from raymerge.teaching.notes import FILE
from raymerge.two_sided.rounds import Iterate, Round, best_step
from raymerge.units import duration

_LAYERS_A_WORKER = 8
# Of moments in the object store at once.
_MOST_WAVE_BYTES = 2 * 10**9


def take_notes(
    course: Course, writers: ScorerSetup, fleet: Fleet, runner: TaskRunner
) -> Counter[str]:
    missing = [index for index, entry in enumerate(course.note_entries) if not entry.has(FILE)]
    lessons = [course.lessons[index] for index in missing]
    answers = complete_answers(lessons, writers, fleet, runner.progress)
    calls = [(Course.take_notes, *given) for given in zip(missing, answers, strict=True)]
    runner.stage("Experts on calibration rows", ray.put(course), calls)
    return Counter(computed=len(missing), reused=len(course.lessons) - len(missing))


def run_rounds(
    rounds: Sequence[Round], start: Iterate, store: Store, runner: TaskRunner
) -> tuple[Iterate, Counter[str]]:
    """Go on from the latest round that the store holds whole."""
    reached, done = start, 0
    for each in rounds:
        step = store.recall("steps", each.path.key)
        entries = (each.path, *each.moment_entries)
        if step is not None and all(e.has(layer.name) for e in entries for layer in each.layers):
            reached, done = each.reached(start, step), each.number + 1
    # A pool, since Ray would start a new process for each task on a GPU.
    with pool_of(Caller, (runner.fleet.workers.cpus, runner.fleet.site), runner.fleet) as pool:
        for each in rounds[done:]:
            started = time.monotonic()
            if each is rounds[-1]:
                store.remember("makings", each.path.key, uuid.uuid4().hex)
            step = _run_round(each, reached, pool, runner.progress, len(rounds))
            if left := len(rounds) - 1 - each.number:
                seconds = left * (time.monotonic() - started)
                runner.progress.say(f"Rounds: about {duration(seconds)} left.")
            store.remember("steps", each.path.key, step)
            if reached.path:
                # Nothing reads a round once the next has ended, and each is larger than the model.
                for entry in (reached.path, *each.earlier_moments):
                    entry.remove()
            reached = each.reached(start, step)
    return reached, Counter(computed=len(rounds) - done, reused=done)


def run_polish(
    polisher: Polisher,
    layers: list[Any],
    start: Candidate,
    place: Place,
    runner: TaskRunner,
    gives_up: Callable[[], bool],
) -> bool:
    """One process trains, with the cores of all the workers that would fit on its node."""
    call = _polish, polisher, layers, start, place
    return runner.long_calls("Polish", [call], polisher.steps, gives_up)


def _run_round(each: Round, start: Iterate, pool: ActorPool, progress: Progress, of: int) -> float:
    """Returns the step to take."""
    shared, course, workers = ray.put(each), each.course, pool.fleet.most
    missing = [
        lesson
        for lesson, entry in enumerate(each.moment_entries)
        if not all(entry.has(layer.name) for layer in each.layers)
    ]

    def run(function: Callable[..., Any], pieces: Iterable[tuple[Any, ...]]) -> list[Any]:
        return [result for _, result in pool.map([(function, shared, start, *p) for p in pieces])]

    with progress.stage(f"Round {each.number + 1} of {of}", 3) as advance:
        run(Round.measure, zip(course.share_out(missing, workers)))
        advance("Moments measured.")
        if wave := _layers_a_wave(each, pool.fleet.present):
            for first in range(0, len(each.layers), wave):
                layers = each.layers[first : first + wave]
                run(_solve_layer, [(layer, ray.put(_as_arrays(each, layer))) for layer in layers])
        else:
            run(_solve_layer_from_disk, zip(each.layers))
        advance("Solved.")
        parts = run(Round.divergences, zip(course.share_out(range(len(course.lessons)), workers)))
        found = sorted(item for part in parts for item in part.items())
        weights = [lesson.weight for lesson in course.lessons]
        means = [fmean(at_step, weights) for at_step in zip(*(kl for _, kl in found), strict=True)]
        step = best_step(means)
        advance(f"Step {step:g}, from a held-out KL of {means[0]:.4f}.")
    return step


def _layers_a_wave(each: Round, workers: int) -> int:
    """Each layer's moments are one object while its wave lasts. 0 if they must wait on disk."""
    largest = max(sum(e.size(layer.name) for e in each.moment_entries) for layer in each.layers)
    return workers * min(_LAYERS_A_WORKER, _MOST_WAVE_BYTES // (workers * largest))


def _as_arrays(each: Round, layer: Layer) -> list[Arrays]:
    return [{key: part.numpy() for key, part in own.items()} for own in each.read_moments(layer)]


def _solve_layer(each: Round, start: Iterate, layer: Layer, views: list[Arrays]) -> None:
    each.solve(start, layer, [{key: as_tensor(part) for key, part in own.items()} for own in views])


def _solve_layer_from_disk(each: Round, start: Iterate, layer: Layer) -> None:
    each.solve(start, layer, each.read_moments(layer))


def _polish(polisher: Polisher, layers: list[Any], start: Candidate, place: Place) -> Iterator[str]:
    course = polisher.course
    fetched = read_on_demand(layers)
    assembler = Assembler(course.layout, fetched, FactorCache(0), course.settings.device)
    with writing_model(place) as folder:
        for loss in polisher.polish(assembler.weights(start), folder):
            yield f"Loss {loss:.4f}."

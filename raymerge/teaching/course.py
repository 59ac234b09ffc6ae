"""A plan's lessons, with their notes in the store and students to take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.engines.protocol import EngineSettings
from raymerge.plan import Lesson, Plan
from raymerge.statistics.store import Entry, Store, digest
from raymerge.tasks.batches import token_count
from raymerge.teaching.notes import Notes, take_notes
from raymerge.teaching.student import Student


@dataclass(frozen=True)
class Course:
    base: Checkpoint
    tokenizer: Checkpoint
    layout: Layout
    settings: EngineSettings
    lessons: list[Lesson]
    note_entries: list[Entry]

    @classmethod
    def of(cls, plan: Plan, store: Store, settings: EngineSettings) -> Self:
        tokenizer = plan.tokenizer or plan.base
        shared = [plan.layout.architecture, store.fingerprint(plan.base), settings.precision]
        if plan.lessons and plan.layout.generates:
            # A teacher's answers are written on the engine, and then tokenized again.
            shared += [settings.name, store.decoding_fingerprint(plan.base, tokenizer)]
        entries = [
            store.entry(
                "outputs",
                shared,
                store.fingerprint(lesson.teacher),
                [row.identity() for row in lesson.rows],
                (lesson.max_new_tokens, lesson.stop),
                *([store.fingerprint(lesson.head)] if lesson.head != lesson.teacher else []),
            )
            for lesson in plan.lessons
        ]
        return cls(plan.base, tokenizer, plan.layout, settings, plan.lessons, entries)

    @property
    def key(self) -> str:
        return digest([entry.key for entry in self.note_entries], [x.weight for x in self.lessons])

    def student(self, trains: bool = False) -> Student:
        return Student(self.base, self.layout, self.settings, trains)

    def notes(self, lesson: int) -> Notes:
        return Notes.read(self.note_entries[lesson], self.lessons[lesson])

    def take_notes(self, lesson: int, answers: Sequence[str]) -> None:
        entry, own = self.note_entries[lesson], self.lessons[lesson]
        take_notes(entry, own, answers, self.base, self.tokenizer, self.layout, self.settings)

    def share_out(self, lessons: Sequence[int], workers: int) -> list[list[int]]:
        """Shares of like cost, so that each worker loads one student and all end together."""

        def tokens_a_row(lesson: int) -> float:
            rows = self.lessons[lesson].rows
            return sum(token_count(row.tokens) for row in rows) / len(rows)

        shares: list[list[int]] = [[] for _ in range(min(workers, len(lessons)))]
        for lesson in sorted(lessons, key=tokens_a_row, reverse=True):
            min(shares, key=lambda share: sum(map(tokens_a_row, share))).append(lesson)
        return shares

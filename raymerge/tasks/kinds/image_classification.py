"""An image with one of several labels, under a trained head or one of CLIP's."""

import hashlib
from functools import partial
from pathlib import Path

from raymerge.config.tasks import TaskSpec
from raymerge.config.values import DataSource, HubData
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.image_processor import load_image_processor
from raymerge.models.heads.task_heads import is_classifier
from raymerge.models.heads.zero_shot import HeadMaker
from raymerge.storage.locks import locked
from raymerge.storage.store.artifacts import LOCKS, Store
from raymerge.tasks.data.images import ImagePreprocessor, image_bytes, read_image_rows
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.example import Tokens
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.kinds.text_classification import TextClassification


class ImageClassification(TextClassification):
    sees_images = True
    columns_hint = "`image` and `label`, or a folder of images for each class"

    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows:
        return read_image_rows(source, spec.columns.image, spec.columns.label)

    def columns_read(self, spec: TaskSpec) -> tuple[str, ...]:
        return spec.columns.image, spec.columns.label

    def split_key(self, spec: TaskSpec) -> None:
        """Split by order, since most images of a large set are never read."""

    def text(self, row: Row, spec: TaskSpec) -> str:
        return Path(row.place).name

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        return Question(hashlib.sha256(image_bytes(source, row, spec.columns.image)).hexdigest())

    def encode(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Tokens]:
        def make() -> ImagePreprocessor:
            processor = load_image_processor(sources.preprocessing)
            config = sources.layout.family.merged_config(sources.base)
            folder = Store(sources.file.job.store).folder / "pixels"
            return ImagePreprocessor(processor, config, folder)

        pictures = sources.once(ImagePreprocessor, make).preprocess(
            source, rows, spec.columns.image
        )
        return [{"picture": picture} for picture in pictures]

    def head(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Checkpoint:
        if not sources.layout.family.is_zero_shot:
            return super().head(sources, index, expert)
        with sources.file.blaming("tasks", index):
            return self._zero_shot_head(sources, sources.file.job.tasks[index], expert)

    def _zero_shot_head(
        self, sources: TaskSources, spec: TaskSpec, expert: Checkpoint | None
    ) -> Checkpoint:
        if expert and is_classifier(expert):
            raise RaymergeError(
                f"{expert} has a trained head, but CLIP is scored by the text of its classes. "
                "Use a fine-tune of the vision tower under frozen heads."
            )
        classes = spec.classes or self._classes_in_data(spec)
        store, base = Store(sources.file.job.store), sources.base
        model = store.fingerprint(base), store.tokenizer_fingerprint(base)
        key = store.artifact("heads", model, classes, spec.templates).key
        maker: HeadMaker = sources.once(HeadMaker, partial(HeadMaker, base))
        with locked(store.folder / LOCKS / key):
            return maker.make(classes, spec.templates, store.folder / "heads" / key)

    def _classes_in_data(self, spec: TaskSpec) -> list[str]:
        found: set[str] = set()
        for source in filter(None, (spec.validation, spec.test, spec.calibration)):
            rows = self.read_rows(source, spec)
            if names := rows.first.class_names(spec.columns.label):
                return names
            found |= {label.strip() for row in rows if (label := row.get(spec.columns.label))}
        if len(found) < 2 or all(label.isdecimal() for label in found):
            raise RaymergeError(
                "the data doesn't name the classes. List them in order as `classes`."
            )
        return sorted(found)


KIND = ImageClassification()

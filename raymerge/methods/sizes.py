"""The bytes and operations of a plan's tensors and passes, from which stages estimate their own."""

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import torch

from raymerge.config.tasks import SPLITS, Split
from raymerge.methods.grams import forward_dtype
from raymerge.models.checkpoints.checkpoint import setting_of
from raymerge.models.device import DeviceSettings
from raymerge.models.export.writer import SHARD_BYTES
from raymerge.models.layout.layers import Layer, Layout
from raymerge.models.layout.routed_experts import is_routed
from raymerge.tasks import vocabulary_chunks
from raymerge.tasks.batches import token_count
from raymerge.tasks.example import Answer, Example
from raymerge.tasks.plan import CalibrationSet, Plan
from raymerge.tasks.task import Task
from raymerge.training.trainable import student_dtype

# The float32 copies that a loss makes of the logits that it has in hand.
_LOGIT_COPIES = 7
# What a backward pass keeps, as a share of the linear layers' inputs and outputs.
_KEPT_TO_TRAIN = 1.8


class Sizes:
    def __init__(
        self, plan: Plan, settings: DeviceSettings, workers: int = 1, room: float = math.inf
    ) -> None:
        """Count for this many workers, each with `room` bytes to use of its device."""
        self.workers, self.room = workers, room
        self.plan, self.settings, self.layout = plan, settings, plan.layout
        layout, layers = plan.layout, plan.layout.layers
        self.parameters, self.solved = layout.parameter_count, layout.solved_count
        #: Bytes for each weight of the export, and of a model that collects Grams.
        self.stored = layout.dtype.itemsize
        self.gram_itemsize = forward_dtype(layout, settings.device).itemsize
        self.model = self.stored * self.parameters
        # The bytes of the largest of each, in float32.
        self.tensor = 4 * max(map(math.prod, layout.shapes.values()))
        matrices = (math.prod(x.shapes[name]) for x in layers for name in x.matrices)
        self.matrix = 4 * max(matrices, default=0)
        self.gram = 4 * max(gram_widths(layout, "activations"), default=0) ** 2
        self.layer = 4 * max(sum(map(math.prod, x.shapes.values())) for x in layers)
        self.layer_grams = max(map(layer_gram_bytes, layers))
        self.layer_matrices = max(map(layer_matrix_bytes, layers))
        #: The bytes of one shard of an export.
        self.shard = min(SHARD_BYTES, self.model)
        #: The operations of one token's forward pass, and of each solved matrix times its Gram.
        self.token_operations = token_operations(plan)
        self.product_operations = sum(
            2 * math.prod(x.shapes[name]) * x.input_width(name) for x in layers for name in x.solved
        )

    @cached_property
    def widest(self) -> int:
        """The most inputs or outputs of a linear layer."""
        return max(moment_widths(self.layout), default=0)

    @cached_property
    def token_width(self) -> float:
        """The inputs and outputs of all the linear layers that one token passes through."""
        widths, shares = {}, _token_shares(self.plan)
        for layer in self.layout.layers:
            for name, matrix in layer.solved.items():
                share, inputs = shares.get(name, 1), layer.input_width(name)
                widths[f"in/{matrix.source}"] = share * inputs
                widths[name] = share * math.prod(layer.shapes[name]) / inputs
        return sum(widths.values())

    @property
    def pass_itemsize(self) -> int:
        """The bytes of an activation in the passes of the teachers, the rounds and the polish."""
        return 2 if self.settings.mixes_precision else 4

    def student(self, trains: bool) -> float:
        dtype = student_dtype(self.layout, self.settings, trains)
        # Autocast keeps a half-size copy of float32 weights.
        is_cast = self.settings.mixes_precision and dtype == torch.float32
        return self.parameters * (dtype.itemsize + 2 * is_cast)

    def checkpoints(self, count: float) -> float:
        """Count the bytes of this many of the checkpoints that are merged."""
        return count * self.layout.read_itemsize * self.parameters

    def forward(self, tokens: float, itemsize: int) -> float:
        return 4 * tokens * max(self.widest, self.token_width / self.layout.depth / 4) * itemsize

    def activations(self, rows: float = math.inf) -> float:
        """Count what the layers keep for the backward pass of a batch of up to this many rows."""
        return self.largest_batch(rows)[0] * _KEPT_TO_TRAIN * self.token_width * self.pass_itemsize

    def logits(self, rows: float = math.inf) -> float:
        """Count the bytes of such a batch's logits."""
        vocabulary = self.plan.model_config.vocab_size if self.layout.generates else 0
        return float(self.largest_batch(rows)[1] * vocabulary * self.pass_itemsize)

    @property
    def loss(self) -> float:
        """The bytes that the loss takes on one chunk of logits."""
        entries = vocabulary_chunks.GPU_ENTRIES * self.settings.on_gpu
        return _LOGIT_COPIES * 4 * min(self.logits() / self.pass_itemsize, entries)

    @property
    def backward(self) -> float:
        """The bytes of a backward pass whose loss takes all of a batch's logits at once."""
        return self.activations() + _LOGIT_COPIES * 4 / self.pass_itemsize * self.logits()

    def largest_batch(self, rows: float) -> tuple[float, float]:
        """Return the most tokens in a training batch, and the most predictions."""
        batches = [
            (count * tokens, count * answer)
            for tokens, answer in self._row_lengths
            for count in [max(1, min(rows, self.settings.training_tokens // tokens))]
        ]
        tokens, predictions = zip((1, 1), *batches, strict=True)
        return max(tokens), max(predictions)

    @cached_property
    def _row_lengths(self) -> set[tuple[int, int]]:
        """The tokens of each calibration row with its answer, and how many of them predict."""
        lengths = set()
        for each in self.plan.calibration_sets:
            for row in each.rows:
                written = each.max_new_tokens if row.answer is None else len(str(row.answer)) // 4
                answer = written if self.layout.generates else 0
                lengths.add((max(token_count(row.tokens) + answer, 1), answer + 1))
        return lengths

    @cached_property
    def gram_tokens(self) -> int:
        return sum(token_count(row) for expert in self.plan.experts for row in expert.calibration)

    @cached_property
    def row_operations(self) -> list[float]:
        """The operations of a forward pass on the mean row of each calibration set."""
        return [
            self.token_operations
            * fmean(
                token_count(row.tokens)
                + self.layout.generates * _written_tokens(each, row.answer, True)
                for row in each.rows
            )
            for each in self.plan.calibration_sets
        ]

    @cached_property
    def split_operations(self) -> dict[Split, float]:
        """The operations of scoring one model on each split."""
        return {split: self.token_operations * self._tokens(split) for split in SPLITS}

    def _tokens(self, split: Split) -> float:
        return sum(scoring_tokens(x, x.examples[split]) for x in self.plan.tasks_with(split))


def token_operations(plan: Plan) -> float:
    """Count the operations of one token's forward pass."""
    layers, shares = plan.layout.layers, _token_shares(plan)
    return 2 * sum(
        math.prod(x.shapes[name]) * shares.get(name, 1) for x in layers for name in x.solved
    )


def _token_shares(plan: Plan) -> dict[str, float]:
    """Return, for each routed expert's matrix, the share of the tokens that pass through it."""
    routed = [name for layer in plan.layout.layers for name in layer.matrices if is_routed(name)]
    count = len({name.split(".")[-3] for name in routed}) or 1
    chosen = setting_of(plan.model_config, "num_experts_per_tok") or count
    return dict.fromkeys(routed, min(chosen / count, 1))


def scoring_tokens(task: Task, rows: Sequence[Example]) -> float:
    """Count the tokens that scoring these rows takes, with three for each that is generated."""
    read = sum(len(request.ids) for row in rows for request in row.loglikelihood_requests)
    rows = [row for row in rows if not row.loglikelihood_requests]
    tokens = read + sum(token_count(row.tokens) for row in rows)
    if predictor := task.scorer.predictor:
        return tokens + predictor.other_tokens(rows)
    if not task.kind.generates:
        return tokens
    written = (_written_tokens(task, row.answer, task.scorer.is_exact) for row in rows)
    return tokens + 3 * sum(written) * (task.sampling.samples if task.sampling else 1)


def _written_tokens(writer: Task | CalibrationSet, answer: Answer | None, is_all: bool) -> float:
    """Guess a reply's tokens, at about four characters each where the answer shows its length."""
    known = len(str(answer)) / 4 + 1 if answer is not None else 0
    return known if known and is_all else max(known, writer.max_new_tokens / 2)


def gram_widths(layout: Layout, kind: str) -> list[int]:
    widths = {
        matrix.source if kind == "activations" else name: layer.input_width(name)
        for layer in layout.layers
        for name, matrix in layer.solved.items()
    }
    return list(widths.values())


def gram_bytes(layout: Layout, kind: str) -> int:
    return 4 * sum(width**2 for width in gram_widths(layout, kind))


def moment_widths(layout: Layout) -> list[int]:
    """List the widths of one calibration set's two-sided moments."""
    outputs = [
        math.prod(layer.shapes[name]) // layer.input_width(name)
        for layer in layout.layers
        for name in layer.solved
    ]
    return gram_widths(layout, "activations") + outputs


def layer_gram_bytes(layer: Layer) -> int:
    widths = {matrix.source: layer.input_width(name) for name, matrix in layer.matrices.items()}
    return 4 * sum(width**2 for width in widths.values())


def layer_matrix_bytes(layer: Layer) -> int:
    return 4 * sum(math.prod(layer.shapes[name]) for name in layer.matrices)

"""The bytes that one worker takes in each stage, counted from tensor shapes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from raymerge import sizing
from raymerge.assembly.transfer import PINNED_BUFFERS, PINNED_BYTES
from raymerge.checkpoints.export import SHARD_BYTES
from raymerge.checkpoints.families import parameters_of
from raymerge.checkpoints.layout import Layer
from raymerge.engines.handover import WAITING_TENSORS
from raymerge.engines.protocol import EngineSettings
from raymerge.engines.vllm_engine import cpu_cache_bytes, longest_sequence, token_bytes
from raymerge.plan import Plan
from raymerge.searching.space import searched_ridges
from raymerge.statistics.factor_cache import needs_float64
from raymerge.statistics.grams import GRAM_TOKENS, plan_passes
from raymerge.tasks.batches import token_count

# Python with torch and transformers, before any tensor, and what vLLM adds to that.
PROCESS_BYTES, _VLLM_BYTES = 0.5e9, 0.5e9
# A CUDA context, and the work space that vLLM sets aside for a batch's activations.
_CONTEXT_BYTES, _VLLM_WORK_BYTES = 0.6e9, 2e9
# How many copies of a matrix a method holds at once, LAPACK's work space included.
_ANCHOR_COPIES = {"average": 4, "task-arithmetic": 4, "regmean": 12, "ace": 16}
_SOLVING_ANCHORS = {"regmean", "regmean++", "ace"}
_USUAL_COPIES = 8
_SOLVER_COPIES, _LOGIT_COPIES = 10, 6
# A backward pass keeps the input and output of each linear layer, and the steps between them.
_KEPT_ACTIVATIONS = 2.5


@dataclass(frozen=True)
class Need:
    stage: str
    host: float
    #: On the worker's GPU, besides vLLM's share of it. Without a GPU, this is host memory too.
    device: float
    #: What to change if `device` is too much.
    remedy: str
    #: The least that vLLM's share of each GPU must hold.
    engine: float = 0
    #: In the object store while the stage runs.
    shared: float = 0
    #: Held once, and not by each worker.
    driver: float = 0
    #: Whether its workers are those that score, which may span GPUs.
    scores: bool = False
    is_one_process: bool = False


class Needs:
    def __init__(self, plan: Plan, settings: EngineSettings) -> None:
        self._plan, self._settings, self._asked = plan, settings, plan.job.resources
        layout = self._layout = plan.layout
        self._parameters, self._solved = layout.parameter_count, layout.solved_count
        self._stored = layout.dtype.itemsize
        # The largest of each, in float32.
        self._tensor = 4 * max(map(math.prod, layout.shapes.values()))
        self._matrix = 4 * max(math.prod(x.shapes[n]) for x in layout.layers for n in x.matrices)
        self._gram = 4 * max(sizing.gram_widths(layout, "activations")) ** 2
        self._layer = 4 * max(sum(map(math.prod, x.shapes.values())) for x in layout.layers)
        self._process = PROCESS_BYTES + settings.on_gpu * PINNED_BUFFERS * PINNED_BYTES
        self._context = settings.on_gpu * _CONTEXT_BYTES

    def stages(self) -> Iterator[Need]:
        plan = self._plan
        if plan.collects_grams:
            yield self._grams()
        if plan.gram_kinds:
            yield self._sums()
        yield self._anchor()
        if plan.job.method.is_two_sided:
            yield self._moments()
            yield self._solve()
        yield self._sharing()
        if plan.tasks:
            yield self._scoring()
        if plan.polish:
            yield self._polish()
        yield self._export()

    def shared_bytes(self) -> float:
        """The most that the layers take in the object store."""
        plan, whole = self._plan, 4 * self._parameters
        added = self._sum_bytes()
        if plan.job.method.is_two_sided:
            added = 4 * self._solved + self._response_bytes()
        base = self._layout.base_dtype.itemsize * self._parameters
        return base + max(whole * len(plan.anchors), whole + added)

    def store_bytes(self) -> float:
        plan = self._plan
        calibrated = plan.collects_grams * len(plan.experts)
        total = calibrated * sizing.gram_bytes(self._layout, "activations") + self._sum_bytes()
        total += (
            4 * self._parameters * len(plan.experts) * (plan.job.method.anchor.name == "fisher")
        )
        total += self._parameters * (4 * len(plan.anchors) + self._stored * bool(plan.polish))
        if plan.job.method.is_two_sided:
            a_round = 2 * 4 * self._solved + sizing.moment_bytes(plan)
            total += min(plan.job.method.rounds, 2) * a_round + self._response_bytes()
        return total

    def model_bytes(self) -> float:
        return self._stored * self._parameters

    def _grams(self) -> Need:
        layers, budget = self._layout.layers, self._asked.gram_memory_gb * 1e9
        sizes = {name: 4 * x.input_width(name) ** 2 for x in layers for name in x.matrices}
        passes = [sum(sizes[name] for name in own.values()) for own in plan_passes(layers, budget)]
        model = self._parameters * (self._stored if self._settings.on_gpu else 4)
        # A layer's other Grams wait for its last one.
        waiting = (len(passes) > 1) * (max(map(self._layer_grams, layers)) - self._gram)
        host = waiting + self._settings.on_gpu * max(passes)
        device = model + max(passes) + self._forward(GRAM_TOKENS, 4)
        return self._need("Grams", host, device, "lower `resources.gram_memory_gb`")

    def _sums(self) -> Need:
        host = max(self._layer_grams(x) + self._layer_matrices(x) for x in self._layout.layers)
        reads_grams = self._settings.on_gpu or "data-free" in self._plan.gram_kinds
        device = 3 * self._matrix + self._gram * (reads_grams + self._settings.on_gpu)
        return self._need("Sums", host, device, "use `method: two-sided`, or a plain merge")

    def _anchor(self) -> Need:
        plan, names = self._plan, {anchor.name or "" for anchor in self._plan.anchors.values()}
        copies = max(_ANCHOR_COPIES.get(name, _USUAL_COPIES) for name in names)
        copies += len(plan.experts) * ("doge" in names)
        device: float = copies * self._matrix + 6 * self._gram * bool(names & _SOLVING_ANCHORS)
        device, host = max(device, _ANCHOR_COPIES["average"] * self._tensor), self._layer
        if "fisher" in names:
            device = max(device, self._student(False) + self._backward() + 8 * self._parameters)
        if "adamerging" in names:
            held = 4 * self._parameters * (len(plan.experts) + 2)
            device += self._student(trains=True) + self._backward() + held
        if "regmean++" in names:
            itemsize = self._stored if self._settings.on_gpu else 4
            tokens = sum(token_count(row) for own in plan.experts for row in own.calibration)
            host += tokens * plan.base.merged_config.hidden_size * itemsize
            device += self._parameters * itemsize + 4 * self._layer
            device += 3 * max(map(self._layer_grams, self._layout.layers))
        key = "method" if plan.job.method.is_plain else "method.anchor"
        return self._need("Anchor", host, device, f"use `{key}: average`")

    def _moments(self) -> Need:
        one = sizing.moment_bytes(self._plan) / len(self._plan.lessons)
        # The sums, their moments and the last lesson's; and probes, if they are compact.
        sums = one * (4 if sizing.moment_rank(self._plan) else 3)
        device = self._student(trains=False) + self._backward() + sums
        remedy = "set `method.moments: compact` with a lower `method.rank`, or use `method: bmm`"
        return self._need("Rounds: moments", 3 * self._tensor, device, remedy)

    def _solve(self) -> Need:
        widest = 4 * max(sizing.moment_widths(self._layout)) ** 2
        host = 2 * self._layer + self._response_bytes() / self._layout.depth
        device = 4 * widest + _SOLVER_COPIES * self._matrix
        return self._need("Rounds: solves", host, device, "use `method: bmm`")

    def _sharing(self) -> Need:
        made = max(map(self._layer_matrices, self._layout.layers))
        made *= len(self._plan.gram_kinds) + self._plan.job.method.is_two_sided
        return Need("Sharing layers", PROCESS_BYTES + made, 0, "", shared=self.shared_bytes())

    def _scoring(self) -> Need:
        plan, settings = self._plan, self._settings
        weights, engine = self._parameters * settings.dtype.itemsize, 0.0
        host, device = self._process, self._context + self._assembly()
        longest = longest_sequence(plan.base, plan.tasks) if self._layout.generates else 0
        if settings.name != "vllm":
            tokens = settings.token_budget * (4 if self._layout.generates else 1)
            device += weights + self._forward(tokens, settings.dtype.itemsize)
            device += tokens * token_bytes(plan.base.config, settings.dtype) if longest else 0
        elif settings.on_gpu:
            split = weights + longest * token_bytes(plan.base.config, settings.dtype)
            engine = split / settings.shards + _VLLM_WORK_BYTES
        else:
            device += weights + cpu_cache_bytes(plan.base.config, settings.dtype, longest)
        if settings.name == "vllm":
            # vLLM gathers a layer's new tensors before it takes them.
            device += max(map(self._layer_matrices, self._layout.layers)) * self._stored / 4
            host += _VLLM_BYTES
            if settings.shards > 1:
                host += settings.shards * (PROCESS_BYTES + _VLLM_BYTES)
                host += (WAITING_TENSORS + 1) * self._tensor * self._stored / 4
        judges = {task.marker.judging.model for task in plan.tasks if task.marker.judging}
        for judge in judges:
            logits = settings.token_budget * judge.config.vocab_size
            device += settings.dtype.itemsize * (parameters_of(judge) + logits)
        changes = ["lower `resources.factor_cache_gb`"] if plan.gram_kinds else []
        changes += ["lower `resources.gpu_memory_share`"] if engine else []
        changes += ["name a smaller `judge`"] if judges else []
        remedy = ", or ".join(changes) or "set `precision: bfloat16`"
        return Need("Scoring", host, device, remedy, engine, self.shared_bytes(), scores=True)

    def _polish(self) -> Need:
        if rank := sizing.polish_rank(self._plan):
            widths = sum(sum(x.shapes[name]) for x in self._layout.layers for name in x.matrices)
            state = 4 * 4 * rank * widths
        else:
            sides = sum(width**2 for width in sizing.moment_widths(self._layout))
            state = 3 * 4 * self._solved + sides * self._settings.dtype.itemsize
        device = self._student(trains=not rank) + state + self._backward() + 2 * self._tensor
        return Need(
            "Polish", self._process + self._shard(), self._context + device,
            "set a lower `polish.rank`, or `polish: false`",
            shared=self.shared_bytes(), is_one_process=True,
        )  # fmt: skip

    def _export(self) -> Need:
        layer = self._layer * self._stored / 4
        return Need(
            "Export", self._process + layer, self._context + self._assembly(),
            "lower `resources.factor_cache_gb`",
            shared=self.shared_bytes(), driver=self._shard() + layer, is_one_process=True,
        )  # fmt: skip

    def _need(self, stage: str, host: float, device: float, remedy: str) -> Need:
        return Need(stage, PROCESS_BYTES + host, self._context + device, remedy)

    def _assembly(self) -> float:
        """On a CPU, the ingredients are views of the object store."""
        plan, stored = self._plan, self._stored / 4
        work = self._tensor * (1 + stored)
        fetched = self._tensor * (1 + stored) + self._matrix
        if plan.gram_kinds:
            every = sum(sizing.gram_bytes(self._layout, kind) for kind in plan.gram_kinds)
            # A search comes back to several ridges for each Gram.
            cache = min(self._asked.factor_cache_gb * 1e9, (plan.trials or math.inf) * every)
            # The latest factor, and the matrix that it solves. Each expert's Gram has unit trace.
            wider = 1 + needs_float64(len(plan.experts), self._lowest_ridge())
            work = max(work, (1 + wider) * self._matrix) + cache + wider * self._gram
            fetched += self._gram * len(plan.gram_kinds)
        return work + 2 * fetched * self._settings.on_gpu

    def _lowest_ridge(self) -> float:
        job = self._plan.job
        return min(*searched_ridges(job, self._layout.generates), *map(min, job.method.ridge))

    def _student(self, trains: bool) -> float:
        is_half = self._settings.on_gpu and self._settings.is_reduced and self._stored == 2
        # Autocast keeps a half-size copy of float32 weights.
        each = 2 if is_half and not trains else 4 + 2 * self._settings.is_reduced
        return each * self._parameters

    def _forward(self, tokens: int, itemsize: int) -> float:
        return 4 * tokens * max(sizing.moment_widths(self._layout)) * itemsize

    def _backward(self) -> float:
        settings, config = self._settings, self._plan.base.config
        rows = (row for lesson in self._plan.lessons for row in lesson.rows)
        tokens = max(settings.training_tokens, *(token_count(row.tokens) for row in rows))
        kept = _KEPT_ACTIVATIONS * sum(sizing.moment_widths(self._layout)) * settings.dtype.itemsize
        logits = _LOGIT_COPIES * 4 * config.vocab_size if self._layout.generates else 0
        return float(tokens * (kept + logits))

    def _shard(self) -> float:
        return min(SHARD_BYTES, self.model_bytes())

    def _sum_bytes(self) -> float:
        kinds = self._plan.gram_kinds
        return sum(sizing.gram_bytes(self._layout, kind) + 4 * self._solved for kind in kinds)

    def _response_bytes(self) -> float:
        return 4 * self._solved * len(self._plan.lessons) * sizing.has_responses(self._plan)

    @staticmethod
    def _layer_grams(layer: Layer) -> int:
        widths = {matrix.source: layer.input_width(n) for n, matrix in layer.matrices.items()}
        return 4 * sum(width**2 for width in widths.values())

    @staticmethod
    def _layer_matrices(layer: Layer) -> int:
        return 4 * sum(math.prod(layer.shapes[name]) for name in layer.matrices)


def cpu_worker_bytes(plan: Plan, settings: EngineSettings) -> float:
    needs = Needs(plan, settings).stages()
    return max(need.host + need.device for need in needs if not need.is_one_process)

"""The interface of a merge rule: its function, how it is tuned, and what else it needs."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch

from raymerge.config.anchor import Anchor
from raymerge.methods.assembly.task_vectors import TaskVectors
from raymerge.methods.sizes import Sizes
from raymerge.models.layout.layers import Layer
from raymerge.models.resident import ResidentModel
from raymerge.storage.store.artifacts import Artifact, Store
from raymerge.tasks.example import Tokens
from raymerge.training.distillation_data import DistillationData

SCALES_NEAR_ONE = (0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.8, 2.0)
SUM_SCALES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
MEAN_SCALES = (0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
#: Parameters that the run supplies. All but the base's tensor have an item for each expert.
_SUPPLIED = ("grams", "fishers", "cutoffs", "seeds", "weights", "base")
_OF_BUILT_INS = ("weights", "base")


LayerDeltas = Iterator[tuple[Layer, dict[str, torch.Tensor]]]


@dataclass(frozen=True)
class RuleInputs:
    anchor: Anchor
    vectors: TaskVectors
    #: For a rule that `needs_teachers`.
    distillation: DistillationData | None
    #: Each expert's calibration rows, for a rule that is built whole.
    rows: list[list[Tokens]]
    #: The tensors that the rule serves. The others take the mean.
    served: frozenset[str]


class Survey(ABC):
    """A pass over each whole expert, for a rule that needs one before it merges any tensor."""

    artifacts: list[Artifact]

    @abstractmethod
    def is_done(self, expert: int) -> bool: ...

    @abstractmethod
    def run(self, model: ResidentModel, expert: int) -> None: ...

    @abstractmethod
    def arguments(self, layer: Layer, name: str, device: torch.device) -> dict[str, Any]:
        """Return the pass's results for one tensor, as arguments of the rule's function."""


@dataclass(frozen=True)
class MergeRule:
    #: Whether it takes gradients on the calibration rows, through each expert's head.
    needs_teachers: ClassVar[bool] = False
    #: Whether `build` makes all layers in one process, in the place of `merge`.
    is_built_whole: ClassVar[bool] = False

    merge: Callable[..., torch.Tensor]
    #: What `raymerge merge` takes. A search chooses among `scales` and the `searched` options.
    default_scale: float = 1.0
    scales: Sequence[float] = SCALES_NEAR_ONE
    searched: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: What `merge` serves. The other tensors take the mean.
    tensors: Literal["linear", "all"] = "linear"
    #: Whether each expert counts in that mean by the square of its change.
    others_by_change: bool = False
    #: An installed method's code, so that a change to it isn't answered from the store.
    source: str | None = None
    #: How many matrices and Grams it holds at once, LAPACK's work space included.
    copies: tuple[int, int] = (8, 0)
    #: The decompositions of a matrix that it makes, given the number of experts.
    decompositions: Callable[[int], int] = field(default=lambda experts: 0)
    #: Whether it costs less to compute again than to store.
    is_quick: bool = False
    #: The default of `rows.calibration`, if that isn't the paper's.
    calibration_rows: int | None = None
    #: The options of which it takes a value for each expert.
    by_expert: tuple[str, ...] = ()
    #: Whether the base can be among the models that it averages, and how many those may be.
    weighs_base: bool = False
    max_models: int | None = None

    def options_for(self, model_type: str) -> dict[str, Any]:
        """Return the options whose defaults depend on the model."""
        return {}

    def survey(self, inputs: RuleInputs, store: Store) -> Survey | None:
        return None

    def training_steps(self, options: Mapping[str, Any]) -> int:
        return 0

    def build(
        self, inputs: RuleInputs, model: ResidentModel, survey: Survey | None
    ) -> Generator[str, None, LayerDeltas]:
        """Yield progress after each training step, and return the layers' task vectors."""
        raise NotImplementedError

    def memory(self, sizes: Sizes) -> tuple[float, float]:
        """Return the bytes that merging by this rule takes on the host, and on the device."""
        matrices, grams = self.copies
        return sizes.layer, max(matrices * sizes.matrix + grams * sizes.gram, 4 * sizes.tensor)

    def stored_bytes(self, sizes: Sizes) -> float:
        return 4 * sizes.parameters

    def takes(self, parameter: str) -> bool:
        # An installed method may have options of its own by these two names.
        is_own = bool(self.source) and parameter in _OF_BUILT_INS
        return parameter in inspect.signature(self.merge).parameters and not is_own

    @property
    def needs_grams(self) -> bool:
        return self.takes("grams")

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each of the function's options."""
        _, *parameters = inspect.signature(self.merge).parameters.values()
        return {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.name not in _SUPPLIED or not self.takes(parameter.name)
        }

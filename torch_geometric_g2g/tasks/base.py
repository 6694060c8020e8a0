"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..data.input_graph import InputGraph
from ..data.objective import Objective
from ..data.to_pyg import OutputEdges
from ..learners.base import TrainingData
from ..learners.query import Query
from ..ops.graph import Graph
from ..parts.model import G2GModel
from ..weighting.readout import Readout

#: A graph to train on. The control has nearest neighbours where edges are missing.
GraphChoice = Literal['learned', 'control', 'given']


class StepPosition(NamedTuple):
    """Which outer step this is, and which ``fold`` of which ``shuffle`` it holds
    out.
    """

    step: int
    fold: int
    shuffle: int


class Split(NamedTuple):
    """The examples of one outer step. Each is on an instance with candidates."""

    objective: Objective
    inner: Query
    outer: Query
    val: Query


class SplitSource(ABC):
    """A source of splits. Random choices follow torch's generator, which the
    loop seeds.
    """

    num_folds = 1
    #: Steps are evaluated by the mean validation loss over so many.
    window = 1

    def prepare(self, model: G2GModel, position: StepPosition) -> None:  # noqa: B027
        """Does what all splits of one outer step share."""

    @abstractmethod
    def split(self, model: G2GModel, position: StepPosition) -> Split: ...


@dataclass
class FinalData:
    """The examples for a final model on one graph. ``everything`` gives one row
    for each example of the user's data, and ``changes`` some input graphs with
    the edges that they get, if those are not their own.
    """

    training: TrainingData
    everything: Callable[[], Iterable[Query]]
    changes: Callable[[], Iterable[tuple[InputGraph, list[Graph] | None]]]
    #: The rows of ``everything`` in the order of the user's data.
    row_order: Tensor | slice = slice(None)


class Task(SplitSource):
    """The labelled examples of one fit. Making one checks all of its input, and
    :meth:`get_type_offset` begins the work.
    """

    objective: Objective
    readout: Readout
    #: The device of the user's data.
    data_device: torch.device
    #: The inner, outer and validation examples among those of the user's data.
    masks: list[Tensor]
    num_labels: tuple[int, int, int]

    # The defaults of the recipe.
    outer_steps: int
    extra_warmup_steps = 12
    metric_steps = 0
    #: The learned metric of the checkpoint from which the fit resumes.
    metric_state: dict[str, Tensor] | None = None
    retention_ratios = (0.1, 0.5)
    burn_in = 20
    weight_decay = 5e-4
    has_surrogates = False
    #: Whether a fit whose graph loses always tries again from the given one.
    retries = False
    #: Whether the examples are in an order in which neighbours are alike.
    is_series = False

    @abstractmethod
    def describe_inputs(self) -> Any:
        """The inputs, by which a checkpoint identifies its fit."""

    def compute_input_digests(self) -> list[int]:
        """Hashes of the inputs that :meth:`describe_inputs` only samples."""
        return []

    @abstractmethod
    def start(self, model: G2GModel) -> None:
        """Adapts the model to the data, and proposes candidates."""

    def finish(self, model: G2GModel) -> None:
        """Fits the model's label predictors on all training labels."""

    def iterate_outputs(
        self, final: FinalData
    ) -> Iterable[tuple[Any, list[OutputEdges]]]:
        """Inputs that the transform is likely to get, with their learned edges."""
        return ()

    @abstractmethod
    def build_training_data(self) -> Any:
        """The raw graph, or list of graphs, for a ``train_fn``: without any label
        that may not train or select.
        """

    def release(self) -> None:
        """Frees what only outer steps and :meth:`build_final_data` need."""

    @abstractmethod
    def build_final_data(
        self, model: G2GModel, choice: GraphChoice, epochs: int
    ) -> FinalData:
        """Only the data ``"given"`` needs no :meth:`get_type_offset`."""

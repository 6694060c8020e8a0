"""The interface of an inner learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..data.objective import Objective
from .query import Query
from .unroll import OptimizerFactory

Predict = Callable[[Query], Tensor]
State = dict[str, Any] | None


@dataclass
class Schedule:
    """How an iterative inner learner is trained in an outer step. ``burn_in`` is
    the number of extra steps for a warm model's first solve.
    """

    optimizer: OptimizerFactory
    steps: int
    unroll_steps: int
    warm_start: bool = False
    burn_in: int = 0


@dataclass
class TrainingData:
    """The data of a final model: each call of ``epoch`` gives its mini-batches."""

    epoch: Callable[[], Iterable[Query]]
    validation: Callable[[], Iterable[Query]]
    #: The most epochs, and the most without a better validation score.
    epochs: int
    patience: int


@dataclass
class TrainedModel:
    """A final model: its state, its predictions, and its validation loss by epoch."""

    state: dict[str, Any]
    predict: Predict
    curve: dict[int, float] = field(default_factory=dict)


class Learner(ABC):
    name: str

    @abstractmethod
    def solve(
        self, objective: Objective, inner: Query, state: State
    ) -> tuple[Predict, State]:
        """Trains on the inner examples, from the ``state`` that it last returned
        for them. The predictions are a function of the graph's weights.
        """

    def train(self, objective: Objective, training: TrainingData) -> TrainedModel:
        """Trains a final model on a fixed graph."""
        raise NotImplementedError

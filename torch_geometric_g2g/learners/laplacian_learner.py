"""Laplacian regularisation as an inner learner."""

from functools import partial

import torch
from torch import Tensor

from ..data.objective import Objective
from ..ops.graph import Graph
from .base import Learner, Predict, Schedule, State, TrainedModel, TrainingData
from .laplacian import LaplacianRegInner
from .query import Query
from .unroll import run_optimizer_steps, unroll

# Uncentred labels are selected below this multiple of the loss of centred ones.
_MAX_PLAIN_LOSS_RATIO = 0.99


class LaplacianLearner(Learner):
    """Without a ``schedule`` the solve is exact and the gradient implicit."""

    name = 'laplacian'

    def __init__(
        self, laplacian: LaplacianRegInner, schedule: Schedule | None = None
    ) -> None:
        self.laplacian, self.schedule = laplacian, schedule

    def solve(
        self, objective: Objective, inner: Query, state: State
    ) -> tuple[Predict, State]:
        out = self.propagate(
            objective, inner.instance.union, inner.index, inner.y, True
        )
        return lambda query: out.index_select(0, query.index), None

    def train(self, objective: Objective, training: TrainingData) -> TrainedModel:
        """Centred class scores favour rare classes, and plain ones common classes. The
        validation loss selects.
        """
        (inner,), (val,) = training.epoch(), training.validation()
        solve = partial(
            self.propagate, objective, inner.instance.union, inner.index, inner.y
        )
        out, is_centered = solve(), True
        if self.schedule is None and objective.kind == 'classification':
            plain = solve(is_centered=False)
            centered_loss, plain_loss = (
                objective.compute_selection_loss(scores[val.index], val.y)
                for scores in (out, plain)
            )
            if plain_loss < _MAX_PLAIN_LOSS_RATIO * centered_loss:
                out, is_centered = plain, False
        return TrainedModel(
            {} if is_centered else {'is_centered': torch.tensor(False, device='cpu')},
            lambda query: out.index_select(0, query.index),
        )

    def propagate(
        self,
        objective: Objective,
        graph: Graph,
        nodes: Tensor,
        y: Tensor,
        in_step: bool = False,
        is_centered: bool = True,
    ) -> Tensor:
        """``in_step`` is true in outer steps, and not for a final prediction."""
        laplacian, schedule = self.laplacian, self.schedule
        if schedule is None:
            return laplacian.propagate(objective, graph, nodes, y, in_step, is_centered)

        fixed, mean = laplacian.build_inner_loss(
            objective, graph.detach(), nodes, y, is_centered
        )
        # A start that depends on no seed makes a prediction repeatable.
        generator = None if in_step else torch.Generator().manual_seed(0)
        out = torch.rand(
            graph.shape[0], len(mean), generator=generator, device='cpu'
        ).to(mean)
        optimizer = schedule.optimizer([out.requires_grad_()])
        tracked = schedule.unroll_steps if in_step else 0
        with torch.enable_grad():
            run_optimizer_steps(optimizer, lambda: fixed(out), schedule.steps - tracked)
        loss, _ = laplacian.build_inner_loss(objective, graph, nodes, y, is_centered)
        (final,), _ = unroll(optimizer, [out], lambda p: loss(p[0]), tracked)
        return objective.to_output(final if tracked else final.detach(), mean)

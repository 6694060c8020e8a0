"""Trains the final model and its control, and compares them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..bilevel.result import Changes, Score
from ..data.input_graph import InputGraph
from ..data.objective import Objective
from ..learners.base import TrainedModel
from ..learners.model import collect_predictions
from ..ops.graph import Graph
from ..tasks.base import FinalData, Task
from ..utils.module_state import move_state_to_cpu
from ..utils.rng import fork_rng

_JACKKNIFE_GROUPS = 20


def build_divergence_error(what: str) -> FloatingPointError:
    return FloatingPointError(
        f'No {what} had a finite validation loss. Lower the rate '
        "of 'inner_optimizer', scale 'data.x', or check 'loss'"
    )


@dataclass
class Outcome:
    """A final model, its outputs for the validation labels ``y``, and its graph."""

    score: Score
    criterion: float
    out: Tensor
    y: Tensor
    changes: dict[Any, Changes]

    def is_better_than(self, other: 'Outcome') -> bool:
        """A tie goes to the lower loss, and then to the sparser graph."""

        def rank(outcome: Outcome) -> tuple[float, ...]:
            edges = sum(
                counts.kept + counts.added for counts in outcome.changes.values()
            )
            values = (outcome.criterion, outcome.score.loss, edges)
            return tuple(math.inf if math.isnan(value) else value for value in values)

        return math.isfinite(self.score.loss) and rank(self) < rank(other)

    def check(self) -> None:
        if not any(map(math.isfinite, self.score.curve.values() or [self.score.loss])):
            raise build_divergence_error('epoch of the final model')


def train_final_model(
    train: Callable[[], TrainedModel],
    task: Task,
    final: FinalData,
    device: torch.device,
    seed: int,
) -> Outcome:
    """All that it returns is on the CPU."""
    objective = task.objective
    # One seed for both graphs: they differ in nothing else.
    with fork_rng(device, seed, 'final'):
        trained = train()
        out, y = collect_predictions(trained.predict, final.training.validation())
        everything = collect_predictions(trained.predict, final.everything())[0].cpu()
    everything = everything[final.row_order]
    loss = float(objective.compute_selection_loss(out, y))
    on_host = out.cpu(), y.cpu()
    score = Score(
        loss,
        objective.compute_metric(
            *((out, y) if callable(objective.metric) else on_host)
        ),
        everything[:, 0] if task.readout.is_flat else everything,
        trained.curve,
        move_state_to_cpu(trained.state),
    )
    criterion = float(objective.compute_criterion(out, y)) if objective.metric else loss
    return Outcome(score, criterion, *on_host, _count_changes(final.changes()))


def _count_changes(
    graphs: Iterable[tuple[InputGraph, list[Graph] | None]],
) -> dict[Any, Changes]:
    totals: dict[Any, Any] = {}
    for graph, edges in graphs:
        for number, relation in enumerate(graph.relations):
            given, loops = relation.edge_count, len(relation.loops)
            counts: list[Any] = [given, given, 0, given, 0]
            if edges is not None:
                edge_index, weight = edges[number].edge_index, edges[number].weight
                is_kept = relation.find_edges(edge_index) >= 0
                if relation.parallel is not None:
                    undirected = graph.is_undirected(relation)
                    column = relation.trace_edges(edge_index, undirected)[0]
                    weight, is_kept = weight[column], is_kept[column]
                kept = int(is_kept.sum())
                of_kept, total = torch.stack(
                    [weight @ is_kept.to(weight), weight.sum()]
                ).tolist()
                counts = [
                    given,
                    kept + loops,
                    len(weight) - kept,
                    of_kept + loops,
                    total,
                ]
            old = totals.get(relation.key, [0] * 5)
            totals[relation.key] = [a + b for a, b in zip(old, counts, strict=True)]
    return {
        key: Changes(
            kept,
            given - kept,
            added,
            of_kept / given if given else total / max(added, 1),
        )
        for key, (given, kept, added, of_kept, total) in totals.items()
    }


def compute_standard_error(
    task: Task,
    function: Callable[[Objective, Tensor, Tensor], Any],
    a: Outcome,
    b: Outcome,
    device: torch.device,
) -> float:
    """Of the difference in ``function(objective, out, y)``, by omitting each of some
    groups of validation examples. In a series, a group is a block.
    """
    size = len(a.y)
    count, rows = min(_JACKKNIFE_GROUPS, size // 2), torch.arange(size, device='cpu')
    if count < 3:
        return math.nan
    # A link and its negative pair are half of the rows apart, and stay together.
    group = rows * count // size if task.is_series else rows % (size // 2) % count

    objective = task.objective
    if not (objective.user_loss or callable(objective.metric)):
        device = rows.device  # A user's function may hold tensors on the fit's device.
        objective = replace(objective, columns=objective.columns.cpu())

    def evaluate(outcome: Outcome, omitted: int) -> float:
        out, y = (
            part[group != omitted].to(device) for part in (outcome.out, outcome.y)
        )
        return float(function(objective, out, y))

    differences = [evaluate(a, index) - evaluate(b, index) for index in range(count)]
    mean = sum(differences) / count
    return math.sqrt((count - 1) / count * sum((d - mean) ** 2 for d in differences))

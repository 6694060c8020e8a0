"""Many graphs, each with labels of its own, for pre-training."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.objective import Objective
from ..learners.query import Instance, Query
from ..ops.sampling import shuffle_items
from ..parts.model import G2GModel
from .base import Split, SplitSource, StepPosition


@dataclass
class PoolMember:
    """``is_injected`` marks the observed pairs that a corruption added.
    ``attacked_nodes`` are the nodes that it aimed at, which attackers pick among the
    training nodes.
    """

    instance: Instance
    objective: Objective
    labelled: Tensor
    y: Tensor
    is_injected: Tensor
    attacked_nodes: Tensor


class Pool(SplitSource):
    """Each split is of one graph: a random inner set, and all its other labels."""

    def __init__(self, members: list[PoolMember]) -> None:
        self.members = members
        #: Whether the graph of the last split has edges of its own.
        self.has_edges = True

    def draw(self, model: G2GModel) -> tuple[PoolMember, Tensor, Tensor]:
        """Half of the time, the scorer's label predictors get the inner labels."""
        member = self.members[int(torch.randint(len(self.members), ()))]
        candidates, objective, nodes = (
            member.instance.candidates,
            member.objective,
            shuffle_items(member.labelled),
        )
        assert candidates is not None
        nodes = nodes[
            torch.isin(nodes, member.attacked_nodes, invert=True).argsort(stable=True)
        ]
        # From 10 to 80 labels a class.
        count = int(10 * 8 ** float(torch.rand(())) * max(len(objective.columns), 4))
        inner, outer = nodes.tensor_split([min(count, len(nodes) // 2)])
        model.get_submodule('scorer.features.predictors').clear()  # type: ignore[operator]
        if torch.rand(()) < 0.5:
            labels = (
                inner,
                objective.to_targets(member.y[inner]),
                objective.kind == 'classification',
            )
            model.scoring.fit_predictors(candidates, labels)
        return member, inner, outer

    def split(self, model: G2GModel, position: StepPosition) -> Split:
        member, inner, outer = self.draw(model)
        self.has_edges = member.instance.data.num_edges > 0
        queries = (
            Query(member.instance, ids, member.y[ids])
            for ids in (inner, outer, outer[:16])
        )
        return Split(replace(member.objective, logarithmic=True), *queries)

"""A linear GCN as a surrogate learner. Unlike the Laplacian, it sees the scale of the
weights.
"""

import torch
from torch import Tensor

from ..data.objective import Objective
from ..ops.smoothing import Smoother
from ..ops.sparse import Pattern, SparseMatrix
from .base import Learner, Predict, State
from .query import Query

_MAX_CHANNELS = 64
_RIDGE = 2.0


def _propagate_two_hops(
    index: Tensor, adjacency: SparseMatrix, loop_weight: Tensor, h: Tensor
) -> Tensor:
    """The rows ``index`` of two hops, from their receptive field alone."""
    second = adjacency[index]
    nodes, position = torch.cat([index, second.pattern.col]).unique(return_inverse=True)
    own_position, col = position.tensor_split([len(index)])
    h = (adjacency[nodes] @ h).addcmul(h[nodes], loop_weight.index_select(0, nodes))
    pattern = Pattern(second.pattern.row, col, (len(index), len(nodes)))
    return (SparseMatrix(pattern, second.value) @ h).addcmul(
        h.index_select(0, own_position), loop_weight.index_select(0, index)
    )


class LinearLearner(Learner):
    """Ridge regression on the projected features, after two hops with GCN's
    normalisation and self-loops of weight 1.
    """

    name = 'linear'

    def solve(
        self, objective: Objective, inner: Query, state: State
    ) -> tuple[Predict, State]:
        instance = inner.instance
        assert instance.candidates is not None and instance.graph is not None
        h = instance.candidates.get_node_table('projected')
        if len(instance.graph.node_types) == 1:
            h = h[:, :_MAX_CHANNELS]
        smooth = Smoother(instance.union.adjacency)
        # On a GPU, selecting the receptive field would synchronise with the host.
        x = (
            _propagate_two_hops(inner.index, smooth.matrix, smooth.loop_weight, h)
            if h.device.type == 'cpu'
            else smooth(h, 2).index_select(0, inner.index)
        )
        targets = objective.to_targets(inner.y).to(h.dtype)
        mean, center = targets.mean(0), x.mean(0)
        gram = (x - center).t() @ (x - center)
        ridge = _RIDGE * (gram.trace() / len(x) + 1e-12)
        eye = torch.eye(len(gram), dtype=h.dtype, device=h.device)
        weight = torch.linalg.solve_ex(
            gram + ridge * eye, (x - center).t() @ (targets - mean)
        )[0]
        # With the classes first, this product is several times faster.
        scores = (weight.t().contiguous() @ h.t()).t().contiguous()
        out = smooth(scores, 2) - center @ weight

        def predict(query: Query) -> Tensor:
            return objective.to_output(out.index_select(0, query.index), mean)

        return predict, None

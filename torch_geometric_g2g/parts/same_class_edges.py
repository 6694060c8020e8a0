"""Joins nodes whose predicted labels agree, however far apart they are.

Nearest neighbours share a node's noise along with its label. Same-class neighbours
share the label alone, so that averaging over them cancels the noise.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.hashing import hash_integers
from ..ops.smoothing import Smoother
from ..utils.module_state import ResizableModule
from .candidates import Candidates
from .node_embeddings import isin_sorted

_LEVELS = 16  # Of confidence, or to a standard deviation of real values.


class ChainSettings(NamedTuple):
    """The nodes of one class and confidence level form a chain."""

    #: A node is joined to the nodes at these distances along its chain.
    offsets: tuple[int, ...]
    #: Below 1, predictions are first smoothed over the scored pairs.
    teleport: float = 1
    #: The number of levels for class probabilities.
    confidence_levels: int | None = None


DENSE_CHAINS = ChainSettings((1, 2, 3))
#: By ``Metadata.revision``. With the offsets 1 and 4, two hops reach 12 distinct nodes.
SPARSE_CHAINS = (ChainSettings((1, 2), 0.7, 8), ChainSettings((1, 4), 0.7, 3))


class SameClassEdges(ResizableModule):
    """``logit`` holds the highest logit of a same-class edge, or nothing for none."""

    logit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer('logit', torch.empty(0))

    def set(self, weight: float) -> None:
        self.logit = self.logit.new_full((int(weight > 0),), weight).logit()

    def join(
        self,
        candidates: Candidates,
        logits: Tensor,
        predictions: Tensor,
        chains: ChainSettings,
        is_categorical: bool,
    ) -> tuple[Candidates, Tensor]:
        """Adds the same-class neighbours to scored pairs. Those that are there keep
        their logits.
        """
        old, keys = candidates.pairs, candidates.pairs.keys
        if chains.teleport < 1:
            matrix = old.to_symmetric_matrix(logits.sigmoid())
            predictions = Smoother(matrix)(predictions, 2, chains.teleport)
        if is_categorical and chains.confidence_levels:
            scale = chains.confidence_levels / _LEVELS
            predictions = F.normalize(predictions, 1) * scale
        i, j = _connect_same_class_nodes(
            predictions,
            candidates.get_node_table('batch'),
            candidates.get_node_table('color'),
            chains.offsets,
        )
        new_keys = i.minimum(j) * old.size + i.maximum(j)
        merged = torch.cat([keys, new_keys]).unique()
        entry_index = torch.searchsorted(merged, keys)
        pairs = old.add_pairs(merged, entry_index)
        new_logits = self.logit.expand(len(pairs))
        if 'rank' not in candidates.nodes:
            # Without ranks, retention would break ties by the node ids.
            ends = candidates.get_node_table('color')[pairs.edge_index].sum(0)
            new_logits = (
                new_logits - (hash_integers(ends) % 2**12).to(logits.dtype) * 2**-18
            )
        logits = new_logits.index_copy(0, entry_index, logits)
        columns = {'is same class': isin_sorted(new_keys.sort()[0], merged)}
        return Candidates(pairs, candidates.nodes, columns, candidates.whole), logits


def _connect_same_class_nodes(
    predictions: Tensor, batch: Tensor, color: Tensor, offsets: tuple[int, ...]
) -> Tensor:
    """Links each node to the next few of its graph, class and level. Their order
    is that of a hash: a finer one would change with rounding, and that of the ids
    often follows the labels.
    """
    value, column = predictions.max(1)
    level = (value.clamp(-4, 4) * _LEVELS + 0.123).floor().long() + 4 * _LEVELS
    group = (batch * predictions.size(1) + column) * (8 * _LEVELS + 1) + level
    ids = torch.arange(len(batch), device=batch.device)
    first = ids.scatter_reduce(0, batch, ids, 'amin', include_self=False)
    order = hash_integers(ids - first[batch]).argsort()
    for key in (color, group):
        order = order[key[order].argsort(stable=True)]
    ends = torch.cat([torch.stack([order[:-k], order[k:]]) for k in offsets], 1)
    return ends[:, group[ends[0]] == group[ends[1]]]

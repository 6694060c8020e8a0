"""The tables of indexed nodes, and their estimates for new nodes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.neighbors import NeighborIndex
from ..parts.label_predictors import LabelPredictors
from ..parts.node_embeddings import CONTROL_NEIGHBORS, NodeEmbeddings

_SELF_WEIGHT = 0.5  # Of a new node's own features, beside each of its neighbours.
_NEAREST_WEIGHT = 0.3
_IS_NEAREST_COLUMN = 6


class LocalPairs(NamedTuple):
    """Pairs from the row of a new node to the id of any node. New ids follow the
    indexed ones.
    """

    rows: Tensor
    others: Tensor
    is_given: Tensor
    features: Tensor


@dataclass(frozen=True)
class NodeTables:
    projected: Tensor
    smoothed: Tensor
    neighborhood: Tensor
    predictions: Tensor
    degree: Tensor
    search: NeighborIndex
    predictors: LabelPredictors | None

    @classmethod
    def from_embeddings(
        cls, embeddings: NodeEmbeddings, predictors: LabelPredictors | None
    ) -> 'NodeTables':
        z = [embeddings.projected, embeddings.smoothed, embeddings.neighborhood]
        predictions = predictors(z)[-1] if predictors else z[0][:, :0]
        return cls(
            z[0],
            z[1],
            z[2],
            predictions,
            embeddings.degree,
            NeighborIndex(z[0]),
            predictors,
        )

    def _gather(self, table: Tensor, new_rows: Tensor, ids: Tensor) -> Tensor:
        """Reads ``table`` followed by ``new_rows``, without copying the table."""
        size = len(table)
        indexed, new = (
            table[ids.clamp_max(size - 1)],
            new_rows[(ids - size).clamp_min(0)],
        )
        return indexed.where((ids < size).view(-1, *[1] * (table.dim() - 1)), new)

    def _sum_neighbors(
        self, table: Tensor, z: Tensor, rows: Tensor, others: Tensor, weight: Tensor
    ) -> Tensor:
        neighbors = self._gather(table, z, others) * weight[:, None]
        return (_SELF_WEIGHT * z).index_add(0, rows, neighbors)

    def build_pairs(self, z: Tensor, given: Tensor) -> LocalPairs:
        """``z`` are the projected new nodes, and ``given`` their distinct edges."""
        stride = len(self.projected) + len(z)
        keys = [
            ends[0] * stride + ends[1]
            for ends in (given, self.search.search(z, CONTROL_NEIGHBORS))
        ]
        merged = torch.cat(keys).unique()
        rows, others = merged // stride, merged % stride
        is_given, is_nearest = (torch.isin(merged, part).to(z.dtype) for part in keys)
        degree = z.new_zeros(len(z)).index_add(0, rows, is_given)
        own, projected, smoothed = (
            z[rows],
            *(self._gather(t, z, others) for t in (self.projected, self.smoothed)),
        )
        # A given edge is left out of the context that scores it.
        context = self._sum_neighbors(self.smoothed, z, rows, others, is_given)[rows]
        context = F.normalize(context - smoothed * is_given[:, None])
        nearest = self._sum_neighbors(self.smoothed, z, rows, others, is_nearest)
        cosines = [
            (own, projected),
            (own, smoothed),
            (context, smoothed),
            (context, projected),
            (F.normalize(nearest)[rows], smoothed),
        ]
        columns = [torch.linalg.vecdot(*pair) for pair in cosines]
        columns += [
            is_given,
            is_nearest,
            degree[rows].log1p(),
            self._gather(self.degree, degree, others).log1p(),
        ]
        pairs = LocalPairs(rows, others, is_given > 0, torch.stack(columns, 1))
        if self.predictors is None:
            return pairs
        predictions = self.predict(z, pairs, is_given / degree[rows].clamp_min(1))
        gap = predictions[rows] - self._gather(self.predictions, predictions, others)
        return pairs._replace(
            features=torch.cat([pairs.features, gap.norm(dim=1, keepdim=True)], 1)
        )

    def predict(self, z: Tensor, pairs: LocalPairs, weight: Tensor) -> Tensor:
        """The label predictions of the new nodes, smoothed over weighted pairs."""
        assert self.predictors is not None
        is_nearest = pairs.features[:, _IS_NEAREST_COLUMN]
        smoothed, neighborhood = (
            F.normalize(
                F.pad(
                    self._sum_neighbors(table, z, pairs.rows, pairs.others, w)[:, :-1],
                    (0, 1),
                )
            )
            for table, w in (
                (self.smoothed, weight),
                (self.neighborhood, is_nearest * _NEAREST_WEIGHT),
            )
        )
        return self.predictors([z, smoothed, neighborhood])[-1]

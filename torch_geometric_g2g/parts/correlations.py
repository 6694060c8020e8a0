"""Pair features for nodes that are described by their values over many samples."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.pairs import Pairs
from ..ops.sparse import Features, as_dense
from .candidates import Candidates
from .feature_space import FeatureSpace
from .node_embeddings import EmbeddingSettings, NodeEmbeddings
from .pair_features import PairFeatures


def _standardize_rows(series: Tensor) -> Tensor:
    """Unit vectors, whose dot products are correlations."""
    return F.normalize(series - series.mean(1, keepdim=True))


class SeriesSpace(FeatureSpace):
    """Compares the rows of ``x``, which are series, by their correlation."""

    def fit(self, x: Features, channels: int, padded: bool = False) -> None:
        self.scale = self.scale.new_ones(x.shape[1])
        self.projection = self.projection.new_zeros(0, x.shape[1] - 1)

    def hash_rows(self, x: Features) -> Tensor:
        """A shared graph has its nodes in one order."""
        return torch.arange(x.shape[0], device=self.scale.device)

    def normalize(self, x: Features) -> Features:
        return _standardize_rows(as_dense(x))

    def forward(self, x: Features) -> Tensor:
        return _standardize_rows(as_dense(x))


class Correlations(PairFeatures):
    r"""The features for :obj:`shared=True`: the correlation of two nodes' series,
    that of their changes, and how well each predicts the other's next value
    beyond what that node's own past does. Each pair also has a free logit.
    """

    width, settings, predictors = 7, EmbeddingSettings(rounds=2, teleport=0.3), None

    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        z, pattern = embeddings.projected, pairs.pattern
        past, future = _standardize_rows(z[:, :-1]), _standardize_rows(z[:, 1:])
        changes = _standardize_rows(z.diff())
        innovation = F.normalize(future - past * (past * future).sum(1, keepdim=True))
        forwards, backwards = (
            pattern.dot(past, innovation),
            pattern.dot(innovation, past),
        )
        if not pairs.relation_groups[0].ordered:
            forwards, backwards = (
                forwards.maximum(backwards),
                forwards.minimum(backwards),
            )
        rows = torch.stack(
            [pattern.dot(z, z), pattern.dot(changes, changes), forwards, backwards]
        )
        rows = (rows - rows.mean(1, keepdim=True)) / rows.std(
            1, correction=0, keepdim=True
        ).clamp_min(1e-6)
        observed = (pairs.observed > 0).to(z.dtype)
        others = [
            observed,
            embeddings.get_relative_weights(pairs),
            embeddings.is_nearest_pair('projected', pairs),
        ]
        features = torch.cat([rows, torch.stack(others)])
        return Candidates(
            pairs,
            {'projected': z},
            {'features': features},
            {'is edgeless': embeddings.is_edgeless},
        )

    def forward(self, candidates: Candidates, embedded: Any) -> tuple[Tensor, Tensor]:
        features = candidates.columns['features']
        observed = features[4] * ~candidates.whole['is edgeless']
        return features, 2 * observed - 1.5 + features[:4].sum(0) / 3

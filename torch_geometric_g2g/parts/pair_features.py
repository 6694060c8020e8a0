"""What the regressor sees of a pair, and the prior that it corrects."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ..data.pairs import Pairs
from .candidates import EMBEDDING_NAMES, Candidates
from .label_predictors import LabelPredictors
from .node_embeddings import EmbeddingSettings, NodeEmbeddings

_SHORT_SMOOTHING = EmbeddingSettings(64, True, rounds=4, teleport=0, max_exact=40_000)
_MAX_CALIBRATION_PAIRS = 2**17


class PairFeatures(nn.Module, ABC):
    r"""The base of the features that a :class:`PairScorer` can use."""

    #: How many features a pair has.
    width: int
    settings = EmbeddingSettings()
    #: The table of :attr:`Candidates.nodes` that the encoder reads.
    encoder_input = 'projected'
    predictors: LabelPredictors | None

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of the constructor."""
        return {}

    def get_encoder_gain(self, num_labels: float) -> float:
        """Beside other features, an encoder at full strength fits a few labelled
        nodes instead of a rule.
        """
        return 0.03

    @abstractmethod
    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        """Computes all that depends on no label and no trained parameter."""

    def embed(self, candidates: Candidates) -> Any:
        """Computes what :meth:`forward` needs for any part of the pairs."""

    @abstractmethod
    def forward(self, candidates: Candidates, embedded: Any) -> tuple[Tensor, Tensor]:
        """Returns the features ``[width, P]`` and the prior logits ``[P]``."""

    def calibrate(self, candidates: Candidates) -> None:
        """Adapts to the pairs of a fit."""


class ObservedWeight(PairFeatures):
    r"""The paper's one feature, :math:`A^{\mathrm{obs}}_{ij}`. The encoder reads
    the node features at their full width.

    Args:
        unobserved_logit (float): Where pairs start that are not observed.
            (default: :obj:`-3`)
        observed_logit (float): Where the heaviest observed ones start.
            (default: :obj:`0`)
    """

    width, settings, encoder_input, predictors = 1, _SHORT_SMOOTHING, 'normalized', None

    def __init__(
        self, unobserved_logit: float = -3.0, observed_logit: float = 0.0
    ) -> None:
        super().__init__()
        self.unobserved_logit, self.observed_logit = unobserved_logit, observed_logit

    @property
    def options(self) -> dict[str, Any]:
        return {
            'unobserved_logit': self.unobserved_logit,
            'observed_logit': self.observed_logit,
        }

    def get_encoder_gain(self, num_labels: float) -> float:
        return 1.0

    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        nodes = {'normalized': embeddings.normalized}
        return Candidates(
            pairs, nodes, {'weight': embeddings.get_relative_weights(pairs)}
        )

    def forward(self, candidates: Candidates, embedded: Any) -> tuple[Tensor, Tensor]:
        weight = candidates.columns['weight']
        return weight[None], _compute_initial_logits(weight, **self.options)


def _compute_initial_logits(
    weight: Tensor, unobserved_logit: float, observed_logit: float = 0
) -> Tensor:
    return torch.where(weight > 0, 2 * weight - 2 + observed_logit, unobserved_logit)


class Similarities(PairFeatures):
    r"""Cosines in three embeddings, degrees, and the agreement of predicted labels,
    with a hand-set prior that favours observed and similar pairs.
    """

    width, settings = 12, _SHORT_SMOOTHING
    predictors: LabelPredictors
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.predictors = LabelPredictors((2.0, 2.0, 2.0))
        self.register_buffer('mean', torch.zeros(self.width, 1))
        self.register_buffer('std', torch.ones(self.width, 1))

    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        nodes = {name: getattr(embeddings, name) for name in EMBEDDING_NAMES}
        ends, local_density = (
            pairs.edge_index,
            embeddings.compute_local_density('projected'),
        )
        first, second = embeddings.degree.log1p()[ends]
        rows = [
            embeddings.get_relative_weights(pairs),
            embeddings.is_nearest_pair('projected', pairs),
            first + second,
            (first - second).abs(),
            local_density[ends].sum(0),
            *(pairs.pattern.dot(view, view) for view in nodes.values()),
        ]
        return Candidates(pairs, nodes, {'features': torch.stack(rows)})

    def embed(self, candidates: Candidates) -> Tensor:
        return self.predictors(candidates.embeddings)

    def _compute_raw_features(
        self, candidates: Candidates, predictions: Tensor
    ) -> Tensor:
        """For classes the chance of an equal label, and otherwise the distance."""
        pattern = candidates.pairs.pattern
        if self.predictors.categorical:
            agreement = torch.stack([pattern.dot(p, p) for p in predictions])
        else:
            agreement = (
                predictions[:, pattern.row] - predictions[:, pattern.col]
            ).norm(dim=2)
        return torch.cat([candidates.columns['features'], agreement])

    def calibrate(self, candidates: Candidates) -> None:
        if len(candidates) > 1:
            sample = candidates[:: 1 + len(candidates) // _MAX_CALIBRATION_PAIRS]
            raw = self._compute_raw_features(sample, self.embed(candidates))
            std, self.mean = torch.std_mean(raw, 1, keepdim=True)
            # A feature that was constant here may not be on another graph.
            self.std = std.where(std > 1e-4, 1)

    def forward(self, candidates: Candidates, embedded: Any) -> tuple[Tensor, Tensor]:
        features = (
            self._compute_raw_features(candidates, embedded)
            .sub_(self.mean)
            .div_(self.std)
        )
        local_density, similarity = features[4:6]
        prior = _compute_initial_logits(candidates.columns['features'][0], -3.0)
        return features, prior + similarity - 0.5 * local_density

"""The default pair features, whose prior is trained across many graphs."""

from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.pairs import Pairs
from ..ops.groups import compute_group_mean
from ..ops.sparse import SparseMatrix
from ..utils.module_state import ModuleWithFlags
from . import pair_statistics
from .candidates import EMBEDDING_NAMES, Candidates
from .label_predictors import LabelPredictors
from .node_embeddings import EmbeddingSettings, NodeEmbeddings, isin_sorted
from .pair_features import PairFeatures

_STATISTIC_COUNT = len(pair_statistics.NAMES)
_LABEL_FEATURE_COUNT, _GRAPH_FEATURE_COUNT = 6, pair_statistics.NUM_DESCRIPTORS + 4
_CHUNK = 2**17
_MAX_FIRST_LOGIT = 3.0
_GIVEN_LOGITS = (-6.0, 4.0)  # For a pair that the given graph lacks, and has.


@cache
def load_pretrained_weights() -> dict[str, Tensor]:
    with (files(__package__) / 'pretrained.pt').open('rb') as file:
        return torch.load(file, weights_only=True)


class PairNetwork(nn.Module):
    """An MLP from the features ``[F, P]`` of pairs and ``[D, groups]`` of their
    graphs to logits ``[P]``.
    """

    def __init__(self, of_pair: int, of_graph: int, hidden: int = 32) -> None:
        super().__init__()
        self.pair = nn.Linear(of_pair, hidden, bias=False)
        self.graph = nn.Linear(of_graph, hidden)
        self.hidden, self.output = (
            nn.Linear(hidden, hidden // 2),
            nn.Linear(hidden // 2, 1),
        )

    def forward(self, features: Tensor, graphs: Tensor, group: Tensor) -> Tensor:
        shift = self.graph(graphs.t())
        shift = shift if len(shift) == 1 else shift.index_select(0, group)
        hidden = torch.addmm(shift, features.t(), self.pair.weight.t()).relu_()
        return self.output(self.hidden(hidden).relu_())[:, 0]


class _Labels(NamedTuple):
    predictions: Tensor
    #: For each relation group, the expected predictions of a node's neighbours.
    expected: list[Tensor]
    #: Each node's highest class probability, or each prediction's squared norm.
    magnitude: Tensor
    typical: Tensor


class Evidence(PairFeatures, ModuleWithFlags):
    r"""The default features: the quantiles of a pair's similarities, with each
    edge left out of its own evidence; numbers that describe the whole graph; and,
    after a fit, the agreement of predicted labels.

    Two small networks come :doc:`pre-trained <pretrained>` and frozen. The
    :obj:`auditor` gives the odds that an observed edge was injected, and the
    :obj:`prior` gives each pair its first logit.

    Args:
        full_width (bool): In a graph without edges, finds the neighbours that stand
            in for them by all the words of sparse features, and not by their
            projection alone. Before any fit and with a number as :obj:`top_k`, it also
            adds :doc:`faint neighbours <pretrained>` to such a graph. (default:
            :obj:`True`)
    """

    width = _STATISTIC_COUNT + 1 + _LABEL_FEATURE_COUNT + 3
    predictors: LabelPredictors
    #: Whether pairs start from the prior, or else from the given graph.
    trusted = True
    flags = ('trusted',)

    def __init__(self, full_width: bool = True) -> None:
        super().__init__()
        self.settings = EmbeddingSettings(full_width=full_width)
        self.predictors = LabelPredictors((2.25, 1.0, 2.25), rounds=3)
        self.auditor = PairNetwork(
            _STATISTIC_COUNT + _LABEL_FEATURE_COUNT, _GRAPH_FEATURE_COUNT - 1
        )
        self.prior = PairNetwork(
            _STATISTIC_COUNT + 1 + _LABEL_FEATURE_COUNT, _GRAPH_FEATURE_COUNT
        )
        self.load_state_dict(load_pretrained_weights(), strict=False)
        self.requires_grad_(False)

    @property
    def options(self) -> dict[str, Any]:
        return {'full_width': self.settings.full_width}

    def get_encoder_gain(self, num_labels: float) -> float:
        return min(max(num_labels / 5000, 0.03), 1.0)

    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        graph, rows = (
            embeddings.graph,
            pair_statistics.compute_pair_statistics(embeddings, pairs),
        )
        nodes = {name: getattr(embeddings, name) for name in EMBEDDING_NAMES}
        nodes.update(batch=graph.batch, color=embeddings.color)
        out = Candidates(pairs, nodes, {'statistics': rows})
        out.whole['descriptors'] = pair_statistics.compute_graph_descriptors(
            embeddings, pairs, rows
        )
        # Only a plain graph has its nearest neighbours as the control.
        out.whole['is given'] = ~embeddings.is_edgeless | graph.is_plain
        if self.settings.full_width and graph.is_plain:
            # The prior makes a neighbour graph low-weight. That of a small set it would
            # almost remove, and removed pairs get no gradient.
            sizes = graph.batch.new_zeros(graph.num_graphs)
            sizes.index_add_(0, graph.batch, torch.ones_like(graph.batch))
            out.whole['is set'] = embeddings.is_edgeless & (
                sizes < pair_statistics.MIN_NODES
            )
        if any(relation_group.ordered for relation_group in graph.relation_groups):
            reverse = (pairs.pattern.col * graph.size + pairs.pattern.row) * len(
                graph.relation_groups
            )
            out.columns['reverse'] = isin_sorted(
                embeddings.observed.keys, reverse + pairs.relation_group
            )
            out.nodes['degree'] = embeddings.degree.log1p()
        self.add_anomaly_scores(out)
        return out

    @torch.no_grad()
    def add_anomaly_scores(self, candidates: Candidates) -> None:
        """Stores the auditor's score for each observed pair, without labels."""
        rows, groups = candidates.columns['statistics'], candidates.whole['descriptors']
        candidates.columns['anomaly score'] = suspicion = torch.zeros_like(rows[0])
        for entry_index in candidates.pairs.observed.nonzero()[:, 0].split(_CHUNK):
            suspicion[entry_index] = (
                self.audit(candidates[entry_index], None).sigmoid().to(rows.dtype)
            )
        vars(candidates).pop('observed', None)
        part = candidates.observed
        values = part.columns['anomaly score'].to(groups.dtype)[None]
        candidates.whole['noise'] = 3 * compute_group_mean(
            part.group, values, groups.size(1)
        )

    def audit(self, candidates: Candidates, labels: _Labels | None) -> Tensor:
        """The log-odds that each observed pair was injected."""
        groups = candidates.whole['descriptors']
        of_pairs, of_graphs = self._compute_label_features(candidates, labels)
        features = torch.cat(
            [candidates.columns['statistics'].to(groups.dtype), of_pairs]
        )
        return self.auditor(features, torch.cat([groups, of_graphs]), candidates.group)

    def embed(self, candidates: Candidates) -> _Labels | None:
        if not self.predictors.is_fitted or 'prior' in candidates.columns:
            return None
        predictions = self.predictors(candidates.embeddings)
        observed, best = candidates.observed, predictions[-1]
        size = candidates.whole['descriptors'].size(1)
        graphs = size // len(candidates.pairs.relation_groups)
        if not self.predictors.categorical:
            spread = predictions.var(1, correction=0).sum(1).clamp_min(1e-12).sqrt()
            predictions = predictions / spread[:, None, None]
            expected, magnitude = [], predictions.square().sum(2)
        else:
            magnitude = best.amax(1)
            expected = [
                _compute_class_lift(
                    best,
                    part,
                    candidates.get_node_table('batch'),
                    graphs,
                    relation_group.ordered,
                )
                for (part, _), relation_group in zip(
                    observed.pairs.by_relation_group,
                    observed.pairs.relation_groups,
                    strict=True,
                )
            ]
        agreement = self._compute_agreement(observed, predictions, magnitude)[[0, -1]]
        return _Labels(
            predictions,
            expected,
            magnitude,
            2 * compute_group_mean(observed.group, agreement, size),
        )

    def _compute_agreement(
        self, candidates: Candidates, predictions: Tensor, magnitude: Tensor
    ) -> Tensor:
        """For each predictor 1 for equal labels, and 0 for unrelated ones."""
        pattern = candidates.pairs.pattern
        dots = torch.stack([pattern.dot(p, p) for p in predictions])
        if self.predictors.categorical:
            chance = self.predictors.bias.square().sum().clamp_max(0.99)
            return dots.sub_(chance).div_(1 - chance).clamp_min_(-1)
        gap = magnitude[:, pattern.row] + magnitude[:, pattern.col] - 2 * dots
        return gap.clamp_min_(0).neg_().exp_().sub_(0.4)

    def _compute_label_features(
        self, candidates: Candidates, labels: _Labels | None
    ) -> tuple[Tensor, Tensor]:
        groups, pairs = candidates.whole['descriptors'], candidates.pairs
        if labels is None:
            return groups.new_zeros(_LABEL_FEATURE_COUNT, len(pairs)), groups.new_zeros(
                3, groups.size(1)
            )
        best, pattern = labels.predictions[-1], pairs.pattern
        lift, min_confidence = groups.new_zeros(2, len(pairs))
        for (part, entry_index), expected in zip(
            pairs.by_relation_group, labels.expected, strict=False
        ):
            lift[entry_index] = (
                part.pattern.dot(expected, best).clamp(0.02, 50).log() / 2
            )
        if labels.expected:
            confidence = labels.magnitude
            min_confidence = confidence[pattern.row].minimum(confidence[pattern.col])
        rows = torch.cat(
            [
                2
                * self._compute_agreement(
                    candidates, labels.predictions, labels.magnitude
                ),
                lift[None],
                min_confidence[None],
            ]
        )
        return rows, F.pad(labels.typical, (0, 0, 0, 1), value=1)

    def precompute_features(self, candidates: Candidates) -> Candidates | None:
        if not self.trusted or any(p.requires_grad for p in self.parameters()):
            return None
        embedded, parts = self.embed(candidates), []
        for chunk in candidates.list_chunks():
            features, prior = self(candidates[chunk], embedded)
            parts.append(torch.cat([features[_STATISTIC_COUNT + 1 : -3], prior[None]]))
        rows = torch.cat(parts, 1)
        of_labels, prior = rows[:-1], rows[-1]
        columns = {**candidates.columns, 'of labels': of_labels, 'prior': prior}
        return replace(candidates, columns=columns)

    def forward(self, candidates: Candidates, embedded: Any) -> tuple[Tensor, Tensor]:
        columns, whole = candidates.columns, candidates.whole
        if (of_pairs := columns.get('of labels')) is None:
            of_pairs, of_graphs = self._compute_label_features(candidates, embedded)
        direction = of_pairs.new_zeros(3, len(candidates))
        if 'reverse' in columns:
            direction[0] = columns['reverse']
            direction[1:] = (
                candidates.get_node_table('degree')[candidates.pairs.edge_index] / 2 - 1
            )
        features = torch.cat(
            [
                columns['statistics'],
                2 * columns['anomaly score'][None],
                of_pairs,
                direction,
            ]
        )
        if self.trusted and 'prior' in columns:
            return features, columns['prior']
        observed, group = features[0], candidates.group
        low, high = _GIVEN_LOGITS
        if not self.trusted:
            return features, low + (high - low) * observed * whole['is given'][group]
        graphs = torch.cat([whole['descriptors'], of_graphs, whole['noise']])
        logits = 5 * observed - 3 + self.prior(features[:-3], graphs, group)
        if 'is set' in whole:
            logits = (low + (high - low) * observed).where(
                whole['is set'][group], logits
            )
        # In a fit, a saturated sigmoid would leave the regressor no gradient.
        return features, logits.clamp_max(
            _MAX_FIRST_LOGIT
        ) if 'relation' in whole else logits


def _compute_class_lift(
    predictions: Tensor, pairs: Pairs, batch: Tensor, graphs: int, ordered: bool
) -> Tensor:
    """For each node and class, how much more often than by chance an observed pair
    of its graph leads from such a node to that class.
    """
    classes, pattern = predictions.size(1), pairs.pattern
    parts = list(
        torch.arange(len(batch), device=batch.device).split(2**22 // classes**2 + 1)
    )
    joint = predictions.new_full((graphs, classes, classes), 1e-3)
    if graphs == 1:
        step = 2**22 // classes + 1
        for i, j in zip(pattern.row.split(step), pattern.col.split(step), strict=True):
            joint += predictions.index_select(0, i).t() @ predictions.index_select(0, j)
    else:
        aggregated = (
            SparseMatrix(pattern, torch.ones_like(pairs.observed)) @ predictions
        )
        for ids in parts:
            joint.index_add_(
                0, batch[ids], predictions[ids, :, None] * aggregated[ids, None]
            )
    joint = joint if ordered else joint + joint.mT
    rows, columns = joint.sum(2, keepdim=True), joint.sum(1, keepdim=True)
    lift = joint * rows.sum(1, keepdim=True) / (rows * columns)
    if graphs == 1:
        return predictions @ lift[0]
    return torch.cat(
        [(predictions[ids, None] @ lift[batch[ids]])[:, 0] for ids in parts]
    )

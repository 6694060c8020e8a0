"""Equations 6 and 7: the encoder, the aggregator and the regressor."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data.pairs import Pairs
from ..ops.sparse import Features, as_dense
from ..utils.module_state import preserve_frozen_parameters
from ..utils.rng import fork_rng
from ..utils.validation import check_counts
from .candidates import Candidates
from .label_predictors import Validation
from .node_embeddings import EmbeddingSettings, NodeEmbeddings
from .pair_features import PairFeatures
from .prior import Evidence


def as_weight(logits: Tensor) -> Tensor:
    return logits.clamp_min(-20).sigmoid()


class Scorer:
    """The interface of a scorer. By default it serves a user's
    ``module(x, edge_index, edge_weight)``.
    """

    settings = EmbeddingSettings()
    #: Whether a part of the pairs can be scored without the others.
    is_pairwise = False
    #: Whether :meth:`calibrate` has an effect.
    needs_calibration = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def adapt(
        self, embeddings: NodeEmbeddings, num_labels: float, redraw: bool
    ) -> None:
        """Starts a fit, with new parameters if it may ``redraw`` them."""

    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        return Candidates(pairs, {'x': as_dense(embeddings.x)})

    def fit_predictors(
        self,
        candidates: Candidates,
        labels: tuple[Tensor, Tensor, bool],
        validation: Validation | None = None,
    ) -> None:
        """``labels`` holds nodes, their targets, and whether those are classes."""

    def precompute_features(self, candidates: Candidates) -> Candidates | None:
        """Candidates with the label features of the current predictors, which are
        kept when the predictors change; or ``None``.
        """

    def calibrate(self, candidates: Candidates) -> None:
        """Adapts to the pairs of a fit."""

    def reset_to_given_graph(self) -> bool:
        """Resets the scorer to the given graph. Returns whether it can."""
        return False

    def embed(self, candidates: Candidates) -> Any:
        """Does the work that is done for each node."""

    def score(self, candidates: Candidates, embedded: Any) -> Tensor:
        pairs = candidates.pairs
        logits = self.module(
            candidates.get_node_table('x'), pairs.edge_index, pairs.observed
        )
        if not isinstance(logits, Tensor) or logits.numel() != len(pairs):
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits)
            raise ValueError(
                f"'scorer' returned {found} for {len(pairs)} pairs. Return one logit "
                'a pair'
            )
        return logits.flatten().to(pairs.observed.dtype)


def _resize_parameter(parameter: Tensor, *shape: int) -> None:
    """Keeps the object, which an optimiser may hold."""
    if parameter.shape != shape:
        parameter.data, parameter.grad = parameter.new_zeros(shape), None


class Encoder(nn.Module):
    r"""The paper's :math:`\alpha`: an MLP with one hidden layer, times a gain."""

    gain: Tensor

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int
    ) -> None:
        super().__init__()
        self.input = nn.Linear(in_channels, hidden_channels)
        self.output = nn.Linear(hidden_channels, out_channels)
        self.register_buffer('gain', torch.tensor(1.0))

    def forward(self, x: Features) -> Tensor:
        r"""Returns :obj:`[out_channels, N]`."""
        hidden = (x @ self.input.weight[:, : x.shape[1]].t() + self.input.bias).relu_()
        return self.gain * self.output(hidden).t().contiguous()


def squared_difference(h: Tensor, pairs: Pairs) -> Tensor:
    r"""The paper's :math:`\beta`, :obj:`[channels, P]`. In a pair with a direction,
    every other channel is the difference itself, which has a sign.
    """
    ends = (pairs.pattern.row, pairs.pattern.col)
    gap = torch.sub(*(h.gather(1, end.expand(len(h), -1)) for end in ends))
    ordered = [relation_group.ordered for relation_group in pairs.relation_groups]
    if not any(ordered):
        return gap.square()
    is_odd = torch.arange(len(h), device=h.device)[:, None] % 2 == 1
    return gap.where(
        is_odd & is_odd.new_tensor(ordered)[pairs.relation_group], gap.square()
    )


class Regressor(nn.Module):
    r"""The paper's :math:`\gamma` before its sigmoid: an MLP with one hidden layer,
    whose output starts at 0. Each of several relations has biases of its own.
    """

    def __init__(self, in_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(in_channels, hidden_channels)
        self.output = nn.Linear(hidden_channels, 1)
        self.relations = nn.Parameter(torch.zeros(hidden_channels + 1, 0))

    def forward(self, features: Tensor, gap: Tensor, relation: Tensor | None) -> Tensor:
        # Pairs run along the last dimension, which suits such narrow layers.
        plain, learned = self.hidden.weight.split([len(features), len(gap)], 1)
        bias, shift = self.hidden.bias[:, None], self.output.bias[0]
        if relation is not None:
            biases = self.relations.gather(1, relation.expand(len(self.relations), -1))
            bias, shift = bias + biases[1:], shift + 4 * biases[0]
        hidden = torch.addmm(bias, plain, features).addmm_(learned, gap).relu_()
        return (self.output.weight @ hidden)[0] + shift


class PairScorer(nn.Module, Scorer):
    r"""The built-in scorer. A pair's logit is

    .. math::
        \mathrm{prior}_{ij} + \gamma \left( \beta(\alpha(\mathbf{x}_i),
        \alpha(\mathbf{x}_j)), \mathrm{features}_{ij} \right),

    with :math:`\alpha` the :class:`Encoder`, :math:`\beta` the
    :func:`squared_difference`, and :math:`\gamma` the :class:`Regressor`.

    Args:
        features (PairFeatures, optional): They bring the prior.
            (default: :class:`Evidence`)
        hidden_channels (int): The hidden size of :math:`\alpha` and
            :math:`\gamma`. (default: :obj:`16`)
        embedding_channels (int): The output size of :math:`\alpha`.
            (default: :obj:`4`)
    """

    is_pairwise = True

    def __init__(
        self,
        features: PairFeatures | None = None,
        hidden_channels: int = 16,
        embedding_channels: int = 4,
    ) -> None:
        super().__init__()
        check_counts(
            1, hidden_channels=hidden_channels, embedding_channels=embedding_channels
        )
        self.features = features or Evidence()
        self.settings = self.features.settings
        calibrate = type(self.features).calibrate
        self.needs_calibration = calibrate is not PairFeatures.calibrate
        self.encoder = Encoder(
            self.settings.channels, hidden_channels, embedding_channels
        )
        self.regressor = Regressor(
            self.features.width + embedding_channels, hidden_channels
        )
        #: A logit for each pair, where the pairs never change.
        self.free = nn.Parameter(torch.zeros(0))
        self.reset_parameters()

    @property
    def sizes(self) -> tuple[int, int]:
        return self.encoder.input.out_features, self.encoder.output.out_features

    def reset_parameters(self) -> None:
        r"""Draws new parameters, apart from the frozen ones."""
        regressor = self.regressor
        with preserve_frozen_parameters(self):
            for layer in (self.encoder.input, self.encoder.output, regressor.hidden):
                layer.reset_parameters()
            for p in (*regressor.output.parameters(), regressor.relations, self.free):
                nn.init.zeros_(p)

    def adapt(
        self, embeddings: NodeEmbeddings, num_labels: float, redraw: bool
    ) -> None:
        layer, count = self.encoder.input, len(embeddings.graph.relation_groups)
        width = getattr(embeddings, self.features.encoder_input).shape[1]
        if self.features.encoder_input == 'projected':
            width = max(width, self.settings.channels)
        if width != layer.in_features:
            self._set_width(width)
            with fork_rng(layer.weight.device, width):
                layer.reset_parameters()
        _resize_parameter(
            self.regressor.relations, layer.out_features + 1, count * (count > 1)
        )
        _resize_parameter(self.free, 0)
        self.encoder.gain.fill_(self.features.get_encoder_gain(num_labels))
        if self.features.predictors is not None:
            self.features.predictors.clear()
        if isinstance(self.features, Evidence):
            self.features.trusted = True
        if redraw:
            self.reset_parameters()

    def _set_width(self, width: int) -> None:
        self.encoder.input.in_features = width
        _resize_parameter(
            self.encoder.input.weight, self.encoder.input.out_features, width
        )

    def add_free_logits(self, candidates: Candidates) -> None:
        _resize_parameter(self.free, len(candidates))
        candidates.columns['number'] = torch.arange(
            len(candidates), device=self.free.device
        )

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, *args: Any
    ) -> None:
        if (saved := state.get(f'{prefix}encoder.input.weight')) is not None:
            self._set_width(saved.size(1))
        for name in ('regressor.relations', 'free'):
            if prefix + name in state:
                _resize_parameter(self.get_parameter(name), *state[prefix + name].shape)
        super()._load_from_state_dict(state, prefix, *args)

    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        return self.features.describe(embeddings, pairs)

    def fit_predictors(
        self,
        candidates: Candidates,
        labels: tuple[Tensor, Tensor, bool],
        validation: Validation | None = None,
    ) -> None:
        # Random vectors, which replace missing features, do not transfer between
        # graphs.
        if self.features.predictors is not None and candidates.whole['has features']:
            self.features.predictors.fit(
                candidates.embedding_sample, *labels, validation
            )

    def precompute_features(self, candidates: Candidates) -> Candidates | None:
        if not isinstance(self.features, Evidence):
            return None
        return self.features.precompute_features(candidates)

    def calibrate(self, candidates: Candidates) -> None:
        self.features.calibrate(candidates)

    def reset_to_given_graph(self) -> bool:
        if not isinstance(self.features, Evidence):
            return False
        self.features.trusted = False
        self.reset_parameters()
        return True

    def embed(self, candidates: Candidates) -> Any:
        """Before any fit, the encoder is not used."""
        is_fitted = 'relation' in candidates.whole
        h = (
            self.encoder(candidates.nodes[self.features.encoder_input])
            if is_fitted
            else None
        )
        return h, self.features.embed(candidates)

    def score(self, candidates: Candidates, embedded: Any) -> Tensor:
        (h, embedded_features), pairs = embedded, candidates.pairs
        features, logits = self.features(candidates, embedded_features)
        if h is None:
            return logits
        relation = None
        if self.regressor.relations.numel():
            relation = candidates.whole['relation'][pairs.relation_group]
        logits = logits + candidates.columns.get('offset', 0)
        if 'number' in candidates.columns:
            logits = logits + 3 * self.free.index_select(
                0, candidates.columns['number']
            )
        return logits + self.regressor(features, squared_difference(h, pairs), relation)

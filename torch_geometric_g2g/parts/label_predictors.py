"""Predicts labels from the embeddings, so that a pair's labels can be compared."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.module_state import ModuleWithFlags
from .candidates import EmbeddingSample

_SHARPNESS = 6.0
_CHUNK = 2**15
# Factors on the ridges. Another replaces the first if its validation loss is below
# this multiple of the first's.
_RIDGE_SCALES, _MAX_LOSS_RATIO = (1.0, 3.0, 0.4), 0.985
_FEW_LABELS = 1000


class Validation(NamedTuple):
    """``compute_loss`` takes the centred class scores ``[n, C]`` of ``nodes``."""

    nodes: Tensor
    compute_loss: Callable[[Tensor], Tensor]


class LabelPredictors(ModuleWithFlags):
    r"""Ridge regressions from each embedding, and from all together, to the labels.

    They are part of the transform's state, so that applying it reads no label.
    In training they never see the outer labels.

    Args:
        ridges (tuple): The penalty for each embedding.
        rounds (int): Rounds of self-training, in which the classes predicted for
            all nodes count as labels too.
    """

    weight: Tensor
    bias: Tensor
    flags, categorical = ('categorical',), False

    def __init__(self, ridges: tuple[float, ...], rounds: int = 0) -> None:
        super().__init__()
        self.ridges, self.rounds = ridges, rounds
        self.register_buffer('weight', torch.zeros(0, 2, 0, 1))
        self.register_buffer('bias', torch.zeros(1))

    @property
    def is_fitted(self) -> bool:
        return len(self.weight) > 0

    def clear(self) -> None:
        self.weight, self.bias = (
            self.weight.new_zeros(0, 2, 0, 1),
            self.bias.new_zeros(1),
        )

    def fit(
        self,
        embeddings: EmbeddingSample,
        nodes: Tensor,
        targets: Tensor,
        categorical: bool,
        validation: Validation | None = None,
    ) -> None:
        r""":obj:`targets` :obj:`[n, C]` are the labels of :obj:`nodes`. With few
        classified nodes, :obj:`validation` selects the regularisation.
        """
        x, targets = embeddings.gather_rows(nodes), targets.to(self.bias)
        self.categorical = categorical
        self.bias = targets.mean(0)
        targets = targets - self.bias
        if not categorical:
            targets = targets / targets.square().mean(0).sqrt().clamp_min(1e-12)
        moment = (targets.t() @ x).t()
        solve = partial(self._solve, embeddings, x.t() @ x, moment, len(nodes))
        self.weight = solve(_RIDGE_SCALES[0])
        if not (validation and categorical and self.rounds) or len(x) > _FEW_LABELS:
            return
        weights = [self.weight, *map(solve, _RIDGE_SCALES[1:])]
        x = embeddings.gather_rows(validation.nodes)
        scores = torch.stack([x @ weight[:, 1].flatten(0, 1) for weight in weights])
        losses = torch.stack(list(map(validation.compute_loss, scores)))
        losses[0] *= _MAX_LOSS_RATIO
        best = int(losses.argmin())
        # The prior is trained on predictions of the default's confidence.
        norms = scores.norm(dim=(1, 2)).clamp_min(1e-12)
        self.weight = weights[best] * (norms[0] / norms[best])

    def _solve(
        self,
        embeddings: EmbeddingSample,
        gram: Tensor,
        moment: Tensor,
        label_count: int,
        ridge_scale: float,
    ) -> Tensor:
        weight = self._build_solver(gram, ridge_scale)(moment)
        if not (self.categorical and self.rounds):
            return weight
        others, square = embeddings.sample
        share = 2 * min(label_count, 500) / len(others)
        solve = self._build_solver(gram + share * square, ridge_scale)
        sharpness = 3 * _SHARPNESS * (1 + ridge_scale) / 2
        bias = self.bias[:, None]
        for _ in range(self.rounds):
            # The smoothed embedding, the second, is the best by itself.
            mixed = weight[:, 1].clone()
            mixed[1:2] += weight[1:2, 0]
            mixed /= min(len(weight), 2)
            # With the classes first, these products are several times faster.
            scores = sharpness * (mixed.flatten(0, 1).t().contiguous() @ others.t())
            guess = (scores + 3 * _SHARPNESS * bias).softmax(0)
            weight = solve(moment + share * ((guess - bias) @ others).t())
        return weight

    def _build_solver(
        self, gram: Tensor, ridge_scale: float
    ) -> Callable[[Tensor], Tensor]:
        count, ridges = len(self.ridges), ridge_scale * gram.new_tensor(self.ridges)
        width = len(gram) // count
        eye = ridges[:, None].expand(-1, width).flatten().diag()
        blocks = (gram + eye).view(count, width, count, width).diagonal(0, 0, 2)
        alone = torch.linalg.cholesky_ex(blocks.movedim(-1, 0)).L
        together = torch.linalg.cholesky_ex(gram + count * eye).L

        def solve(moment: Tensor) -> Tensor:
            first = moment.unflatten(0, (count, width)).cholesky_solve(alone)
            return torch.stack(
                [first, moment.cholesky_solve(together).reshape_as(first)], 1
            )

        return solve

    def forward(self, embeddings: list[Tensor]) -> Tensor:
        r"""Returns the predictions :obj:`[len(embeddings) + 1, N, C]`."""
        if not self.is_fitted:
            return embeddings[0].new_zeros(len(embeddings) + 1, len(embeddings[0]), 1)
        if len(embeddings[0]) <= _CHUNK:
            return self._predict(embeddings).contiguous()
        out = embeddings[0].new_empty(
            len(embeddings) + 1, len(embeddings[0]), len(self.bias)
        )
        for start in range(0, len(embeddings[0]), _CHUNK):
            rows = slice(start, start + _CHUNK)
            out[:, rows] = self._predict([view[rows] for view in embeddings])
        return out

    def _predict(self, embeddings: list[Tensor]) -> Tensor:
        # Nodes go last: a softmax over a short last dimension is slow.
        parts = [
            (weight.mT.flatten(0, 1) @ view.t()).view(2, -1, len(view))
            for view, weight in zip(embeddings, self.weight, strict=True)
        ]
        alone, together = torch.stack(parts, 1)
        out = torch.cat([alone, together.sum(0, keepdim=True)])
        if self.categorical:
            out = (_SHARPNESS * (out + self.bias[:, None])).softmax(1)
        return out.mT

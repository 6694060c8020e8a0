"""What the labels mean, and how outputs are scored against them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .metrics import Metric, check_metric, compute_metric

Kind = Literal['classification', 'multilabel', 'regression']
KINDS: tuple[Kind, ...] = ('classification', 'multilabel', 'regression')
Loss = Callable[[Tensor, Tensor], Tensor]

_MAX_CALIBRATION_VALUES = 2**14


@dataclass
class Objective:
    """Labels are class ids ``[n]`` for classification, and else ``[n, T]``.

    ``columns`` lists the output columns that have labels: for classification,
    the classes that occur. The model outputs ``probabilities`` or else logits.
    ``metric`` is the one that the user named, if any.
    """

    kind: Kind
    columns: Tensor
    user_loss: Loss | None = None
    probabilities: bool = False
    metric: str | Metric | None = None
    default_metric: str | None = None
    #: Whether the outer loss is a logarithm, which puts data sets on one scale.
    logarithmic: bool = False
    #: Whether some labels ``[n, T]`` have NaN entries, which are unknown.
    has_missing: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.metric, str):
            check_metric(self.metric, self.kind)

    @property
    def _reported(self) -> str | Metric:
        return self.metric or self.default_metric or _METRICS[self.kind]

    @property
    def metric_name(self) -> str:
        metric = self._reported
        if callable(metric):
            return getattr(metric, '__name__', 'metric').replace('<lambda>', 'metric')
        return metric if self.metric else _TITLES.get(metric, metric)

    @cached_property
    def width(self) -> int:
        return int(self.columns[-1]) + 1

    @cached_property
    def for_surrogates(self) -> 'Objective':
        return replace(self, user_loss=None, probabilities=False)

    def to_logits(self, out: Tensor) -> Tensor:
        if not self.probabilities or self.kind == 'regression':
            return out
        eps = torch.finfo(out.dtype).eps
        return out.logit(eps) if self.kind == 'multilabel' else out.clamp_min(eps).log()

    def to_targets(self, y: Tensor) -> Tensor:
        """The labels as real numbers, one column for each of ``columns``."""
        if self.kind == 'classification':
            return y[:, None] == self.columns
        # An unknown entry becomes the column mean, which is 0 after centring.
        return y.where(~y.isnan(), y.nanmean(0).nan_to_num()) if self.has_missing else y

    def to_output(self, centred: Tensor, mean: Tensor) -> Tensor:
        """Turns a fit to the centred :meth:`to_targets` into a model's output."""
        if self.kind != 'classification':
            return centred + (mean - 0.5 if self.kind == 'multilabel' else mean)
        # Class scores stay centred, or the commonest class would win wherever
        # labels are far. It only breaks the tie where no label reaches.
        centred = centred + 1e-30 * mean
        width = self.width
        if width == len(self.columns):
            return centred
        unseen_score = centred.detach().amin(1, keepdim=True) - 1
        return unseen_score.repeat(1, width).index_copy(1, self.columns, centred)

    def compute_loss(self, out: Tensor, y: Tensor) -> Tensor:
        """The inner model's training loss."""
        y = y if self.kind == 'classification' else y.to(out.dtype)
        loss = self.user_loss or (
            lambda out, y: _LOSSES[self.kind](self.to_logits(out), y)
        )
        if not self.has_missing:
            return loss(out, y)
        # Unknown entries get a perfect prediction, so that the shapes stay as they are.
        is_known, has_logits = ~y.isnan(), not self.probabilities
        perfect = -30.0 if self.kind == 'multilabel' and has_logits else 0.0
        scale = y.numel() / is_known.sum().clamp_min(1)
        return scale * loss(out.where(is_known, perfect), y.nan_to_num())

    def compute_selection_loss(self, out: Tensor, y: Tensor) -> Tensor:
        """The loss at the best temperature, which evaluates a graph apart from
        how confident the model is.
        """
        if self.user_loss or self.kind == 'regression':
            return self.compute_loss(out, y)
        out, targets = self.to_logits(out), self.to_targets(y).to(out.dtype)
        if self.kind == 'classification':
            out = out.index_select(1, self.columns)
            out = out - out.mean(1, keepdim=True)
        share = None
        if self.has_missing:
            out, share = out * ~y.isnan(), (~y.isnan()).to(out.dtype)
            share = share / share.mean()
        tiny = torch.finfo(out.dtype).tiny
        out = out / out.detach().abs().max().clamp_min(tiny)
        out = out * (out.square().mean() + 1e-12).rsqrt()
        # Smoothing keeps the best temperature finite when all are right.
        chance = 1 / out.size(1) if self.kind == 'classification' else 0.5
        targets = targets * (1 - 1 / (len(y) + 2)) + chance / (len(y) + 2)

        scales = torch.logspace(-4, 6, 51, 2, dtype=out.dtype, device=out.device)
        # Examples go last: a softmax over a short last dimension is slow.
        out, targets = out.t().contiguous(), targets.t().contiguous()

        def compute_losses(scale: Tensor, step: int = 1) -> Tensor:
            logits, expected = scale[:, None, None] * out[:, ::step], targets[:, ::step]
            if self.kind == 'classification':
                return (expected * logits.log_softmax(1)).sum((1, 2)) / -logits.size(2)
            losses = F.softplus(logits) - expected * logits
            return (losses if share is None else losses * share[::step].t()).mean(
                (1, 2)
            )

        step = 1 + out.numel() // _MAX_CALIBRATION_VALUES
        with torch.no_grad():
            losses = compute_losses(scales, step)
        if step == 1 and not out.requires_grad:
            return losses.min()
        return compute_losses(scales[losses.argmin(0, keepdim=True)], 1)[0]

    def compute_outer_loss(self, out: Tensor, y: Tensor) -> Tensor:
        """For regression the logarithm, whose gradient has no unit."""
        loss = self.compute_selection_loss(out, y)
        if self.logarithmic or (self.kind == 'regression' and not self.user_loss):
            return loss.clamp_min(torch.finfo(loss.dtype).tiny).log()
        return loss

    def compute_metric(self, out: Tensor, y: Tensor) -> float:
        """The reported metric."""
        if callable(metric := self._reported):
            value = float(metric(out, y))
            if self.has_missing and math.isnan(value) and out.isfinite().all():
                raise ValueError(
                    "'metric' returned NaN for labels with unknown (NaN) entries. "
                    'Make it ignore those entries'
                )
            return value
        return compute_metric(metric, self.kind, self.to_logits(out), y)

    def compute_criterion(self, out: Tensor, y: Tensor) -> Tensor:
        """What picks the epoch and the graph. Lower is better."""
        if self.metric is None:
            return self.compute_selection_loss(out, y)
        if not out.isfinite().all():
            return out.new_tensor(torch.nan)
        sign = 1 if self.metric == 'mae' else -1
        return torch.tensor(
            sign * self.compute_metric(out, y), dtype=torch.double, device='cpu'
        )


_METRICS = {'classification': 'accuracy', 'multilabel': 'f1', 'regression': 'r2'}
_TITLES = {'f1': 'micro F1', 'r2': 'R2'}
_LOSSES: dict[Kind, Loss] = {
    'classification': F.cross_entropy,
    'multilabel': F.binary_cross_entropy_with_logits,
    'regression': F.mse_loss,
}

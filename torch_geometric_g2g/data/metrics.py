"""The metrics that a user can name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Metric = Callable[[Tensor, Tensor], Any]
_FOR_CLASSES, _FOR_VALUES = ('accuracy', 'f1', 'auroc', 'ap'), ('r2', 'mae')
METRICS = (*_FOR_CLASSES, *_FOR_VALUES)


def check_metric(name: str, kind: str) -> None:
    allowed = _FOR_VALUES if kind == 'regression' else _FOR_CLASSES
    if name not in allowed:
        raise ValueError(
            f"'metric' is {name!r}, but the task is {kind}. "
            f'Use one of {", ".join(map(repr, allowed))}'
        )


def compute_metric(name: str, kind: str, logits: Tensor, y: Tensor) -> float:
    """With two classes, F1, AUROC and AP are those of class 1. With more they are
    means over the classes in ``y``. Multi-label F1 is the micro average.
    """
    logits, y = logits.detach().cpu().double(), y.cpu()
    if not logits.isfinite().all():
        return float('nan')
    is_single = kind == 'classification'
    predicted = logits.argmax(1) if is_single else logits > 0
    is_known = ~y.isnan()
    if name == 'accuracy':
        return float((predicted == y)[is_known].double().mean())

    if name == 'auroc':
        return _average_over_columns(_compute_auroc, logits, y, is_single)

    from sklearn import metrics  # Slow to import, and most fits do without it.

    if name == 'mae':
        return metrics.mean_absolute_error(y[is_known], logits[is_known])
    if name == 'r2':
        # Centring each column makes this the variance-weighted mean over columns.
        mean = y.double().nanmean(0)
        return metrics.r2_score((y - mean)[is_known], (logits - mean)[is_known])
    if name == 'ap':
        return _average_over_columns(
            metrics.average_precision_score, logits, y, is_single
        )
    average = 'macro' if is_single and logits.size(1) != 2 else 'binary'
    both = (part[is_known].long().numpy() for part in (y, predicted))
    return metrics.f1_score(*both, average=average, zero_division=0)


def _compute_auroc(labels: Tensor, scores: Tensor) -> float:
    """The Mann-Whitney statistic. It is the default for links, and scikit-learn's
    import and input checks would be a large part of such a fit.
    """
    positive, negative = scores[labels], scores[~labels].sort().values
    twice_below = sum(
        int(torch.searchsorted(negative, positive, right=right).sum())
        for right in (False, True)
    )
    return twice_below / (2 * len(positive) * len(negative))


def _average_over_columns(
    compute: Callable[[Tensor, Tensor], float],
    logits: Tensor,
    y: Tensor,
    is_single: bool,
) -> float:
    """The mean of ``compute(labels, scores)`` over the columns with both labels."""
    if is_single:
        is_binary = logits.size(1) == 2
        logits = logits.log_softmax(1)[:, int(is_binary) :]
        y = y[:, None] == torch.arange(logits.size(1), device='cpu') + is_binary
    columns = (
        (scores[~labels.isnan()], labels[~labels.isnan()].bool())
        for scores, labels in zip(logits.t(), y.t(), strict=True)
    )
    values = [
        compute(labels, scores)
        for scores, labels in columns
        if labels.any() and not labels.all()
    ]
    return sum(values) / len(values) if values else float('nan')

"""Trains the metric in which candidates are searched.

The inner learner is kernel regression on the complete graph of a mini-batch: a label is
predicted as the softmax-weighted mean of the other labels. It has a closed form, so
every pair of the mini-batch gets a hypergradient, and not only today's neighbours.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.objective import Objective
from ..ops.sampling import shuffle_items
from ..parts.candidates import EmbeddingSample
from ..parts.label_predictors import LabelPredictors
from ..parts.learned_metric import (
    LearnedMetric,
    compute_column_scale,
    draw_weights,
    encode,
)
from ..parts.node_embeddings import NodeEmbeddings
from .unroll import take_optimizer_step

_MIN_LABELS, _MAX_LABELS, _MAX_VALIDATION_LABELS = 64, 20_000, 2048
_MIN_LABELS_PER_COMPONENT = 4
_OUTER_SIZE, _BATCH_SIZE, _REFERENCE_SIZE = 256, 768, 2048
_EVALUATE_EVERY, _EARLY_STOPPING_STEPS = 20, 60
_SPARSITY, _AVERAGING = 0.3, 0.05
# Ratios to the best loss in the fixed space. The first is needed to keep the metric.
# Training ends at a ratio above ``1 + _TRIAL_STEPS / step``.
_MAX_LOSS_RATIO, _TRIAL_STEPS = 1.02, 5


class Labels(NamedTuple):
    nodes: Tensor
    y: Tensor

    def sample(self, count: int) -> 'Labels':
        rows = shuffle_items(torch.arange(len(self.y), device=self.y.device))[:count]
        return Labels(self.nodes[rows], self.y[rows])


def fit_metric(
    metric: LearnedMetric,
    embeddings: NodeEmbeddings,
    objective: Objective,
    train: Labels,
    val: Labels,
    steps: int,
) -> None:
    """Leaves ``metric`` empty unless it beats the fixed space on ``val``."""
    if not steps or len(train.y) < _MIN_LABELS:
        return
    fixed, inputs = embeddings.projected, embeddings.metric_input
    if inputs is fixed and len(train.y) < _MIN_LABELS_PER_COMPONENT * fixed.size(1):
        return
    train, val = train.sample(_MAX_LABELS), val.sample(_MAX_VALIDATION_LABELS)
    metric.fit_normalization(inputs)
    x, val_x = (metric.normalize(inputs[part.nodes]) for part in (train, val))
    targets = objective.to_targets(train.y).to(x.dtype)
    limit = _evaluate_fixed_space(objective, fixed, train, val)
    weights, loss = _train_weights(objective, x, targets, val_x, val.y, steps, limit)
    if loss < _MAX_LOSS_RATIO * limit:
        metric.load_state_dict(metric.state_dict() | weights)
    else:
        metric.clear()


def _predict(
    objective: Objective, queries: Tensor, keys: Tensor, targets: Tensor
) -> Tensor:
    """Kernel regression. Returns logits, or values for regression."""
    # Small blocks stay in a CPU's cache.
    parts = queries.split(_OUTER_SIZE) if queries.device.type == 'cpu' else [queries]
    mean = torch.cat([(part @ keys.t()).softmax(1) @ targets for part in parts])
    if objective.kind == 'regression':
        return mean
    if objective.kind == 'multilabel':
        return (mean + 1e-3).log() - (1.001 - mean).log()
    logits = mean.new_full((len(mean), objective.width), -30.0)
    return logits.index_copy(1, objective.columns, (mean + 1e-3).log())


def _train_weights(
    objective: Objective,
    x: Tensor,
    targets: Tensor,
    val_x: Tensor,
    val_y: Tensor,
    steps: int,
    fixed_space_loss: float,
) -> tuple[dict[str, Tensor], float]:
    """Returns the best moving average of the weights, and its validation loss."""
    weights, log_temperature = draw_weights(x.size(1), x), x.new_full((), 2.7)
    average = {name: value.clone() for name, value in weights.items()}
    params = [p.requires_grad_() for p in (*weights.values(), log_temperature)]
    optimizer = torch.optim.AdamW(params, 0.02, weight_decay=0.2, fused=True)
    rows = torch.arange(len(x), device=x.device)
    shape = min(len(x), _OUTER_SIZE), min(len(x), _BATCH_SIZE)
    self_pairs = -1e4 * torch.eye(*shape, dtype=x.dtype, device=x.device)
    best, best_loss, best_step = average, math.inf, 0
    for step in range(1, steps + 1):
        batch = shuffle_items(rows)[:_BATCH_SIZE]
        z, labels = encode(weights, x[batch]), targets[batch]
        similarity = torch.addmm(
            self_pairs, log_temperature.exp() * z[:_OUTER_SIZE], z.t()
        )
        loss = _compute_loss(
            objective, similarity.softmax(1) @ labels, labels[:_OUTER_SIZE]
        )
        loss = loss + _SPARSITY * compute_column_scale(weights).mean()
        take_optimizer_step(optimizer, loss)
        with torch.no_grad():
            rate = max(_AVERAGING, 2 / (step + 1))
            average = {k: v.lerp(weights[k], rate) for k, v in average.items()}
            if step % _EVALUATE_EVERY and step < steps:
                continue
            queries = log_temperature.exp() * encode(average, val_x)
            keys = encode(average, x[:_REFERENCE_SIZE])
            out = _predict(objective, queries, keys, targets[:_REFERENCE_SIZE])
            if (
                val_loss := float(objective.compute_selection_loss(out, val_y))
            ) < best_loss:
                best, best_loss, best_step = average, val_loss, step
        has_failed_trial = best_loss > fixed_space_loss * (1 + _TRIAL_STEPS / step)
        if has_failed_trial or step - best_step >= _EARLY_STOPPING_STEPS:
            break
    return best, best_loss


def _compute_loss(objective: Objective, mean: Tensor, targets: Tensor) -> Tensor:
    if objective.kind == 'regression':
        return (F.mse_loss(mean, targets) + 1e-30).log() / 2
    positive = targets * (mean + 1e-3).log()
    if objective.kind == 'classification':
        return -positive.sum(1).mean()
    return -(positive + (1 - targets) * (1.001 - mean).log()).mean()


@torch.no_grad()
def _evaluate_fixed_space(
    objective: Objective, fixed: Tensor, train: Labels, val: Labels
) -> float:
    """The best loss of kernel and of ridge regression, which the scorer also has."""
    z, val_z = fixed[train.nodes], fixed[val.nodes]
    targets = objective.to_targets(train.y).to(z.dtype)
    keys, mean = z[:_REFERENCE_SIZE], targets.mean(0)
    outs = [
        _predict(objective, scale * val_z, keys, targets[:_REFERENCE_SIZE])
        for scale in (10, 30, 90)
    ]
    gram = z.t() @ z + 2 * torch.eye(z.size(1), dtype=z.dtype, device=z.device)
    weights = [torch.linalg.solve(gram, z.t() @ (targets - mean))]
    if objective.kind == 'classification':
        with torch.device(z.device):
            predictors = LabelPredictors((2.25,), rounds=3).to(z.device, z.dtype)
        predictors.fit(EmbeddingSample([fixed]), train.nodes, targets, True)
        weights.append(predictors.weight[0, 1])
    outs += [objective.to_output(val_z @ weight, mean) for weight in weights]
    losses = [objective.compute_selection_loss(out, val.y) for out in outs]
    return float(torch.stack(losses).min())

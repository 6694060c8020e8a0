"""Fits a scorer that needs only a node's neighbours to imitate the full transform."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.rng import fork_rng
from .node_tables import LocalPairs

_HIDDEN_CHANNELS, _STEPS, _MAX_PAIRS = 16, 200, 2**15


@dataclass(frozen=True)
class LocalScorer:
    """An MLP with two outputs: the logits of retention and of the weight."""

    moments: Tensor
    hidden: Tensor
    output: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        x = F.pad((features - self.moments[0]) / self.moments[1], (0, 1), value=1)
        return F.pad((x @ self.hidden).tanh(), (0, 1), value=1) @ self.output


def fit_local_scorer(pairs: LocalPairs, weight: Tensor) -> LocalScorer:
    """``weight`` is what the transform gives each pair, or 0 if it drops the pair."""
    step = 1 + len(weight) // _MAX_PAIRS
    features, weight = pairs.features[::step].clone(), weight[::step].clone()
    std, mean = torch.std_mean(features, 0, correction=0)
    with fork_rng(torch.device('cpu'), 'local scorer'):
        hidden = 0.3 * torch.randn(len(mean) + 1, _HIDDEN_CHANNELS, device='cpu').to(
            mean
        )
    output = mean.new_zeros(_HIDDEN_CHANNELS + 1, 2)
    scorer = LocalScorer(
        torch.stack([mean, std.where(std > 1e-6, torch.inf)]), hidden, output
    )
    is_kept = (weight > 0).to(weight.dtype)
    targets, shares = (
        torch.stack([is_kept, weight], 1),
        F.pad(is_kept[:, None], (1, 0), value=1),
    )
    optimizer = torch.optim.AdamW(
        [hidden.requires_grad_(), output.requires_grad_()], 0.03, fused=True
    )
    with torch.enable_grad():
        for _ in range(_STEPS):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(
                scorer(features), targets, shares
            ).backward()
            optimizer.step()
    return LocalScorer(scorer.moments, hidden.detach(), output.detach())


def calibrate_thresholds(scores: Tensor, pairs: LocalPairs, is_kept: Tensor) -> Tensor:
    """The scores above which the transform's share of added and of given pairs lies."""
    thresholds = []
    for mask, default in ((~pairs.is_given, torch.inf), (pairs.is_given, 0.0)):
        ordered, count = scores[mask].sort(descending=True)[0], int(is_kept[mask].sum())
        if len(ordered) == 0 or count in (0, len(ordered)):
            thresholds.append(
                default if len(ordered) == 0 else -torch.inf if count else torch.inf
            )
        else:
            thresholds.append(float(ordered[count - 1 : count + 1].mean()))
    return scores.new_tensor(thresholds)

"""An embedding of the nodes that is learned from the labels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.module_state import ResizableModule

#: With more columns, the metric reads their projection.
MAX_METRIC_COLUMNS = 400
_QUANTILE_COUNT, _HIDDEN_CHANNELS, _OUT_CHANNELS = 256, 64, 15
# A constant last coordinate keeps the length of a vector in its direction.
_CONSTANT_COORDINATE = 2.0
_CHUNK = 2**15
_WEIGHT_NAMES = ('log_scale', 'linear', 'hidden', 'bias', 'output')


class LearnedMetric(ResizableModule):
    """Maps raw columns to unit vectors: normal scores, a learned scale for each
    column, and a linear map plus an MLP. All are buffers, which are empty unless
    ``learners.metric_learning`` has found it better than the fixed feature space.
    """

    quantiles: Tensor
    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ('quantiles', 'moments', *_WEIGHT_NAMES):
            self.register_buffer(name, torch.empty(0))

    @property
    def is_fitted(self) -> bool:
        return len(self.get_buffer('linear')) > 0

    def clear(self) -> None:
        self.load_state_dict({k: v.new_empty(0) for k, v in self.state_dict().items()})

    def fit_normalization(self, x: Tensor) -> None:
        """Makes the unit, offset and skew of each column irrelevant."""
        count = min(len(x), _QUANTILE_COUNT)
        rows = (torch.arange(count, device=x.device) * 2 + 1) * len(x) // (2 * count)
        self.quantiles = torch.cat(
            [part.sort()[0][:, rows] for part in x.t().split(32)]
        )
        std, mean = torch.std_mean(self._to_normal_scores(self.quantiles.t()), 0)
        self.moments = torch.stack([mean, std.where(std > 1e-6, torch.inf)])

    def _to_normal_scores(self, x: Tensor) -> Tensor:
        columns = x.t().contiguous()
        below = torch.searchsorted(self.quantiles, columns)
        below += torch.searchsorted(self.quantiles, columns, right=True)
        share = (below.t().to(x.dtype) + 0.5) / (2 * self.quantiles.size(1) + 1)
        return torch.special.ndtri(share)

    def normalize(self, x: Tensor) -> Tensor:
        return (self._to_normal_scores(x) - self.moments[0]) / self.moments[1]

    def forward(self, x: Tensor) -> Tensor:
        weights: Any = {name: self.get_buffer(name) for name in _WEIGHT_NAMES}
        return torch.cat(
            [encode(weights, self.normalize(part)) for part in x.split(_CHUNK)]
        )


def draw_weights(in_channels: int, like: Tensor) -> dict[str, Tensor]:
    def draw(rows: int, columns: int, gain: float = 1) -> Tensor:
        bound = gain / rows**0.5
        return torch.empty(rows, columns, device='cpu').uniform_(-bound, bound).to(like)

    return {
        'log_scale': like.new_zeros(in_channels),
        'linear': draw(in_channels, _OUT_CHANNELS),
        'hidden': draw(2 * in_channels, _HIDDEN_CHANNELS),
        'bias': like.new_zeros(_HIDDEN_CHANNELS),
        'output': draw(_HIDDEN_CHANNELS, _OUT_CHANNELS, 0.1),
    }


def compute_column_scale(weights: dict[str, Tensor]) -> Tensor:
    """The scales have a mean square of 1, so that the columns compete."""
    scale = (3 * weights['log_scale']).exp()
    return scale * scale.square().mean().rsqrt()


def encode(weights: dict[str, Tensor], x: Tensor) -> Tensor:
    """``x`` is normalised. Its centred magnitude shows the MLP symmetric effects."""
    scale = compute_column_scale(weights)
    x, magnitude = x * scale, (x.abs() - 0.8) * scale
    hidden = torch.addmm(
        weights['bias'], torch.cat([x, magnitude], 1), weights['hidden']
    )
    z = torch.addmm(x @ weights['linear'], F.silu(hidden), weights['output'])
    return F.normalize(F.pad(z, (0, 1), value=_CONSTANT_COORDINATE))

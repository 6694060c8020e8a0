"""The normalised space in which nodes are compared."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.input_graph import NodeType
from ..ops.groups import compute_group_median
from ..ops.hashing import hash_integers
from ..ops.sparse import Features, SparseMatrix, as_dense, compress_features
from ..utils.module_state import ResizableModule

_MAX_COUNT_DENSITY = 0.25
_MAX_TABLE_WIDTH = 1000
_MAX_DEVIATIONS = 10  # A value further from the median is an outlier.
_MAX_MEDIAN_VALUES = 2**24
_MAX_OFFSET = 100  # In mean absolute deviations.
_CODED_COLUMNS = 32
# A constant last coordinate keeps the length of a vector in its direction, so
# that cosines also tell points apart in one or two dimensions.
_CONSTANT_COORDINATE = 0.5


class FeatureSpace(ResizableModule):
    r"""Maps the features of one node type to unit vectors.

    Sparse counts get TF-IDF; other columns are divided by their range. Either
    way the unit of a column does not matter, and outliers are clipped first.
    Principal components follow.
    """

    is_counts: Tensor
    bounds: Tensor
    scale: Tensor
    center: Tensor
    projection: Tensor
    #: What :meth:`shift` subtracts from each column, or nothing.
    origin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer('is_counts', torch.tensor(False))
        self.register_buffer('bounds', torch.empty(2, 0))
        self.register_buffer('scale', torch.empty(0))
        self.register_buffer('center', torch.empty(0))
        self.register_buffer('projection', torch.empty(0, 0))
        self.register_buffer('origin', torch.empty(0))

    def fit_origin(self, node_type: NodeType) -> None:
        """Finds the columns whose offset, as in UTM coordinates or timestamps, would
        take up the digits of single precision.
        """
        if (x := node_type.precise_x) is None:
            return
        median = x.median(0).values
        spread = (x - median).abs_().double().mean(0)
        origin = median.where((median.abs() > _MAX_OFFSET * spread) & (spread > 0), 0)
        if origin.any():
            self.origin = origin.to(self.origin)

    def shift(self, node_type: NodeType) -> Features:
        """Returns the features minus ``origin``, subtracted before any rounding."""
        assert node_type.x is not None
        if len(self.origin) == 0:
            return node_type.x
        if (x := node_type.precise_x) is None:
            return compress_features(as_dense(node_type.x) - self.origin)
        return compress_features(
            (x - self.origin.to(x.device, torch.double)).to(self.origin)
        )

    @property
    def is_empty(self) -> bool:
        """Whether no feature tells two nodes apart."""
        return not self.scale.any()

    def fit(self, x: Features, channels: int, padded: bool = False) -> None:
        r"""Unless it is :obj:`padded`, few features give fewer channels."""
        size = x.shape[0]
        low, high, _, count = _compute_column_statistics(x)
        varies = high > low
        is_sparse = count[varies].sum() < _MAX_COUNT_DENSITY * size * varies.sum()
        # Measurements beside one-hot columns are sparse too, but are no counts.
        is_table = (count[varies] == size).any() & (len(count) <= _MAX_TABLE_WIDTH)
        self.is_counts = is_sparse & ~is_table
        if self.is_counts:
            matrix = x if isinstance(x, SparseMatrix) else SparseMatrix.from_tensor(x)
            typical_value = compute_group_median(
                matrix.pattern.col, matrix.value.abs(), len(count)
            )
            self.bounds = torch.stack([-typical_value, typical_value]) * _MAX_DEVIATIONS
            magnitude = _compute_column_statistics(self._clip_outliers(matrix).abs())[2]
            scale = (1 + (size / count).log()) * count / magnitude
        else:
            self.bounds, extent = _compute_bounds_and_range(as_dense(x))
            scale = 1 / extent
        self.scale = scale.where(varies, 0)

        self.center = torch.zeros_like(scale)
        self.center = _compute_column_statistics(self.normalize(x))[2] / size
        x = self.normalize(x)
        if not padded:
            channels = min(channels, 8 * (int(varies.sum()) // 8 + 1))
        self.projection = self._fit_principal_axes(x, channels - 1)
        spread = self._project(x, self.projection).square_().sum(1).mean()
        self.projection /= spread.sqrt().clamp_min(1e-12)

    def _clip_outliers(self, x: Features) -> Features:
        if isinstance(x, Tensor):
            return x.clamp(self.bounds[0], self.bounds[1])
        low, high = self.bounds.index_select(1, x.pattern.col)
        return SparseMatrix(x.pattern, x.value.clamp(low, high))

    def normalize(self, x: Features) -> Features:
        r"""Scales :obj:`x`. Counts stay uncentred, and so sparse."""
        if not self.is_counts:
            return (
                as_dense(self._clip_outliers(as_dense(x)))
                .mul_(self.scale)
                .sub_(self.center)
            )
        x = self._clip_outliers(x)
        if isinstance(x, Tensor):
            return F.normalize(x * self.scale)
        x = x.scale(cols=self.scale)
        square = SparseMatrix(x.pattern, x.value.square()).sum_rows()
        return x.scale(rows=square.clamp_min(1e-24).rsqrt())

    def hash_rows(self, x: Features) -> Tensor:
        """A coarse hash of each row. It takes no sum of real numbers, whose last
        bits would depend on the order of the nodes.
        """
        is_live = self.scale != 0
        if self.is_counts:
            matrix = x if isinstance(x, SparseMatrix) else SparseMatrix.from_tensor(x)
            words = (hash_integers(is_live.cumsum(0)) * is_live)[matrix.pattern.col]
            return words.new_zeros(matrix.shape[0]).index_add_(
                0, matrix.pattern.row, words
            )
        live = is_live.nonzero()[:_CODED_COLUMNS, 0]
        median = self.bounds[:, live].mean(0).nan_to_num()
        levels = (as_dense(x)[:, live] - median).mul_(7.37 * self.scale[live])
        levels = levels.clamp_(-99, 99).add_(0.123).floor_().long()
        return levels.mul_(
            hash_integers(torch.arange(len(live), device=live.device))
        ).sum(1)

    def _project(self, x: Features, axes: Tensor) -> Tensor:
        return (x @ axes).sub_((self.center * self.is_counts) @ axes)

    def _fit_principal_axes(self, x: Features, requested: int) -> Tensor:
        live = self.scale.nonzero()[:, 0]
        out = self.scale.new_zeros(len(self.scale), requested)
        if len(live) <= requested:
            out[live, torch.arange(len(live), device=live.device)] = 1
            return out
        # Subspace iteration. Unlike `torch.svd_lowrank`, it always starts on the
        # side of the features, so that the order of the nodes does not matter.
        generator = torch.Generator().manual_seed(0)
        size = (len(live), min(requested + 17, len(live)))
        basis = torch.randn(size, generator=generator, device='cpu').to(out)
        for step in range(4):
            basis = out.new_zeros(len(out), size[1]).index_copy(0, live, basis)
            image = self._project(x, basis)
            if step < 3:
                # `image` has zero mean, so `x` needs no centring on the way back.
                basis = torch.linalg.qr((x.t() @ image)[live]).Q
        variance, rotation = torch.linalg.eigh(image.t() @ image)
        axes = basis @ (rotation * (variance > 1e-6 * variance[-1]))
        axes = axes[:, -requested:].flip(1)
        return axes * axes.pow(3).sum(0).sign()

    def forward(self, x: Features) -> Tensor:
        parts = x.split(2**15) if isinstance(x, Tensor) else [x]
        projected = (self._project(self.normalize(p), self.projection) for p in parts)
        return torch.cat(
            [
                F.normalize(F.pad(p, (0, 1), value=_CONSTANT_COORDINATE))
                for p in projected
            ]
        )


def _compute_bounds_and_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Where each column's outliers begin, and the range of its other values."""
    bounds, extents = [], []
    for columns in x.split(max(_MAX_MEDIAN_VALUES // len(x), 1), 1):
        columns = columns.t().contiguous()
        median = columns.median(1, keepdim=True).values
        gap = (columns - median).abs_()
        radius = gap.masked_fill(gap == 0, torch.nan).nanmedian(1, keepdim=True).values
        radius = _MAX_DEVIATIONS * radius.nan_to_num()
        low, high = columns.where(gap <= radius, median).aminmax(dim=1)
        bounds.append(torch.cat([median - radius, median + radius], 1))
        extents.append(high - low)
    return torch.cat(bounds).t().contiguous(), torch.cat(extents)


def _compute_column_statistics(x: Features) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each column's minimum, maximum, sum and number of non-zeros."""
    if isinstance(x, Tensor):
        count = torch.stack([part.count_nonzero(0) for part in x.split(2**12)])
        return x.amin(0), x.amax(0), x.sum(0), count.sum(0).to(x.dtype)
    col, zero = x.pattern.col, x.value.new_zeros(x.shape[1])
    count = col.bincount(minlength=x.shape[1]).to(zero.dtype)
    # A column without zeros must not start from one.
    edge = zero.masked_fill(count == x.shape[0], torch.inf)
    return (
        edge.scatter_reduce(0, col, x.value, 'amin'),
        (-edge).scatter_reduce(0, col, x.value, 'amax'),
        zero.index_add(0, col, x.value),
        count,
    )

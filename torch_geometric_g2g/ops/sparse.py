"""Sparse products that can be differentiated any number of times.

The stock alternatives either drop second-order terms without an error
(``torch_sparse``, ``sampled_addmm``) or allocate a dense gradient
(``torch.sparse.mm``). Here two functions are each other's backward pass.
"""

import warnings
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Gathering so many values is faster than building a sparse tensor.
_MAX_GATHERED_VALUES = 2**15
# From this length, torch sorts integers on a CPU by radix, which is much faster.
_MIN_RADIX_LENGTH = 2**15


def _sort_index(index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """A stable sort of values below ``bound``."""
    count = len(index)
    if not (
        index.device.type == 'cpu' and count > _MIN_RADIX_LENGTH // 5 and bound < 2**31
    ):
        return index.sort(stable=True)
    padded = F.pad(index.int(), (0, max(_MIN_RADIX_LENGTH - count, 0)), value=bound)
    values, order = padded.sort(stable=True)
    return values[:count].long(), order[:count]


def tile_index(index: Tensor, stride: int, count: int) -> Tensor:
    """``count`` copies of ``index``, each larger by ``stride`` than the last."""
    shift = stride * torch.arange(count, device=index.device)
    return (shift[:, None] + index).flatten()


class Pattern:
    """The positions of a sparse matrix's entries. ``row`` is ascending."""

    def __init__(self, row: Tensor, col: Tensor, shape: tuple[int, int]) -> None:
        self.row = row.contiguous()
        self.col = col.contiguous()
        self.shape = shape

    @classmethod
    def sort(
        cls, row: Tensor, col: Tensor, shape: tuple[int, int]
    ) -> tuple['Pattern', Tensor]:
        """Returns the pattern of unsorted entries, and their order in it."""
        row, order = _sort_index(row, shape[0])
        return cls(row, col.index_select(0, order), shape), order

    @cached_property
    def ptr(self) -> Tensor:
        bounds = torch.arange(self.shape[0] + 1, device=self.row.device)
        return torch.searchsorted(self.row, bounds)

    @cached_property
    def transposed(self) -> tuple['Pattern', Tensor]:
        return Pattern.sort(self.col, self.row, (self.shape[1], self.shape[0]))

    def tile(self, count: int) -> 'Pattern':
        """``count`` copies along the diagonal."""
        if count == 1:
            return self
        rows, columns = self.shape
        row, col = (
            tile_index(self.row, rows, count),
            tile_index(self.col, columns, count),
        )
        return Pattern(row, col, (count * rows, count * columns))

    def select_first_rows(self, rows: int) -> 'Pattern':
        """The first ``rows`` rows."""
        size = int(self.ptr[rows])
        return Pattern(self.row[:size], self.col[:size], (rows, self.shape[1]))

    def add_diagonal(self) -> tuple['Pattern', Tensor]:
        """Adds an entry ``(i, i)`` at the end of each row, without a sort. Also
        returns the order in it of the old entries followed by the new ones.
        """
        count, size = len(self.row), self.shape[0]
        nodes = torch.arange(size, device=self.row.device)
        order = torch.arange(count + size, device=self.row.device)
        entry_index = torch.cat([order[:count] + self.row, self.ptr[1:] + nodes])
        order = torch.empty_like(order).index_copy_(0, entry_index, order)
        del entry_index
        row, col = (
            torch.cat([old, nodes]).index_select(0, order)
            for old in (self.row, self.col)
        )
        return Pattern(row, col, self.shape), order

    def get_row_entries(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Lists the entries in ``rows``: for each, its row's position in
        ``rows`` and its own position in the pattern.
        """
        start = self.ptr[rows]
        count = self.ptr[rows + 1] - start
        owner = torch.repeat_interleave(count)
        shift = (start + count - count.cumsum(0)).index_select(0, owner)
        return owner, shift + torch.arange(len(owner), device=rows.device)

    def select_subgraph(self, ids: Tensor) -> tuple['Pattern', Tensor]:
        """The entries whose row and column are both in ``ids``, renumbered,
        and their positions in this pattern.
        """
        row, entry = self.get_row_entries(ids)
        position = ids.new_full((self.shape[1],), -1)
        position[ids] = torch.arange(len(ids), device=ids.device)
        col = position.index_select(0, self.col.index_select(0, entry))
        inside = (col >= 0).nonzero()[:, 0]
        return (Pattern(row[inside], col[inside], (len(ids), len(ids))), entry[inside])

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        """Returns ``left[i] @ right[j]`` for every entry ``(i, j)``."""
        if torch.is_grad_enabled():
            return _SDDMM.apply(self, left, right)
        return _sddmm(self, left, right)


class SparseMatrix:
    """A sparse matrix whose values may require gradients."""

    def __init__(
        self, pattern: Pattern, value: Tensor, symmetric: bool = False
    ) -> None:
        self.pattern = pattern
        self.value = value
        self.symmetric = symmetric
        self._transposed: SparseMatrix | None = None

    @classmethod
    def from_tensor(cls, x: Tensor) -> 'SparseMatrix':
        """Collects the non-zero entries of a matrix of any layout."""
        if x.layout == torch.strided:
            row, col = x.nonzero(as_tuple=True)
            value = x[row, col]
        else:
            x = x.to_sparse_coo().coalesce()
            stored = x.values() != 0
            (row, col), value = x.indices()[:, stored], x.values()[stored]
        return cls(Pattern(row, col, (x.size(0), x.size(1))), value)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    def t(self) -> 'SparseMatrix':
        if self._transposed is not None:
            return self._transposed
        pattern, order = self.pattern.transposed
        out = SparseMatrix(pattern, self.value.index_select(0, order))
        # A copy made under `no_grad` would detach the values in later passes.
        if not self.value.requires_grad:
            self._transposed = out
        return out

    def __matmul__(self, dense: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _SpMM.apply(self, self.value, dense)
        return _spmm(self.pattern, self.value, dense)

    def __getitem__(self, rows: Tensor) -> 'SparseMatrix':
        row, entry = self.pattern.get_row_entries(rows)
        pattern = Pattern(
            row, self.pattern.col.index_select(0, entry), (len(rows), self.shape[1])
        )
        return SparseMatrix(pattern, self.value.index_select(0, entry))

    def abs(self) -> 'SparseMatrix':
        return SparseMatrix(self.pattern, self.value.abs())

    def sum_rows(self) -> Tensor:
        out = self.value.new_zeros(self.shape[0])
        return out.index_add(0, self.pattern.row, self.value)

    def scale(
        self, rows: Tensor | None = None, cols: Tensor | None = None
    ) -> 'SparseMatrix':
        """Returns ``diag(rows) @ self @ diag(cols)``."""
        value = self.value
        if rows is not None:
            value = value * rows.index_select(0, self.pattern.row)
        if cols is not None:
            value = value * cols.index_select(0, self.pattern.col)
        return SparseMatrix(self.pattern, value, self.symmetric and rows is cols)

    def to_dense(self) -> Tensor:
        return self.value.new_zeros(self.shape).index_put_(
            (self.pattern.row, self.pattern.col), self.value, accumulate=True
        )


Features = Tensor | SparseMatrix
_MAX_DENSITY = 0.2  # Above this share of non-zeros, dense products are as fast.


def compress_features(x: Tensor) -> Features:
    """Picks the layout by content, so that equal values give equal results."""
    if x.layout == torch.strided:
        count = torch.stack([part.count_nonzero() for part in x.split(4096)]).sum()
        return SparseMatrix.from_tensor(x) if count < _MAX_DENSITY * x.numel() else x
    matrix = SparseMatrix.from_tensor(x)
    return matrix if len(matrix.value) < _MAX_DENSITY * x.numel() else matrix.to_dense()


def build_block_diagonal(blocks: list[Features]) -> Features:
    if len(blocks) == 1:
        return blocks[0]
    parts, rows, cols = [], 0, 0
    for block in blocks:
        matrix = SparseMatrix.from_tensor(block) if isinstance(block, Tensor) else block
        parts.append(
            (matrix.pattern.row + rows, matrix.pattern.col + cols, matrix.value)
        )
        rows, cols = rows + matrix.shape[0], cols + matrix.shape[1]
    row, col, value = map(torch.cat, zip(*parts, strict=True))
    return SparseMatrix(Pattern(row, col, (rows, cols)), value)


def as_dense(x: Features) -> Tensor:
    return x if isinstance(x, Tensor) else x.to_dense()


def _spmm(pattern: Pattern, value: Tensor, dense: Tensor) -> Tensor:
    # `embedding_bag` is torch's fastest sparse-dense product on a CPU.
    dense, value = (t.detach() if t.requires_grad else t for t in (dense, value))
    return torch.embedding_bag(
        dense.contiguous(),
        pattern.col,
        pattern.ptr,
        per_sample_weights=value.to(dense.dtype).contiguous(),
        include_last_offset=True,
    )[0]


def dot_rows(left: Tensor, right: Tensor, pairs: Tensor) -> Tensor:
    """Returns ``left[i] @ right[j]`` for ``pairs`` ``[2, P]`` in any order."""
    if not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)):
        return _dot_gathered_rows(left, right, *pairs)
    # Sorted pairs make the backward pass two sparse products instead of two scatters.
    pattern, order = Pattern.sort(pairs[0], pairs[1], (len(left), len(right)))
    dots = pattern.dot(left, right)
    return torch.empty_like(dots).scatter(0, order, dots)


def _dot_gathered_rows(left: Tensor, right: Tensor, row: Tensor, col: Tensor) -> Tensor:
    step = max(
        (2**17 if left.device.type == 'cpu' else 2**27) // max(left.size(1), 1), 1
    )
    if len(row) <= step:
        return (left.index_select(0, row) * right.index_select(0, col)).sum(1)
    chunks = zip(row.split(step), col.split(step), strict=True)
    return torch.cat([_dot_gathered_rows(left, right, i, j) for i, j in chunks])


def _sddmm(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    size, right = len(pattern.row), right.to(left.dtype)
    # The kernel takes neither more entries than a matrix has nor half precision, and
    # on a GPU it needs sorted, distinct columns. Its time also grows with the rows.
    if (
        size * left.size(1) <= _MAX_GATHERED_VALUES
        or not len(left) // 4 < size <= len(left) * len(right)
        or left.element_size() < 4
        or left.device.type != 'cpu'
    ):
        return _dot_gathered_rows(left, right, pattern.row, pattern.col)
    # The kernel is many times slower unless rows fill whole SIMD registers.
    if padding := -left.size(1) % 8:
        left, right = F.pad(left, (0, padding)), F.pad(right, (0, padding))
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Sparse ')
        mask = torch.sparse_csr_tensor(
            pattern.ptr,
            pattern.col,
            left.new_zeros(size),
            pattern.shape,
            device=left.device,
            check_invariants=False,
        )
        return torch.sparse.sampled_addmm(mask, left, right.t()).values()


class _SpMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: SparseMatrix, value: Tensor, dense: Tensor) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(dense if value.requires_grad else None)
        return _spmm(matrix.pattern, value, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, for_value, for_dense = ctx.needs_input_grad
        (dense,) = ctx.saved_tensors
        # A later derivative needs to tell the two halves of the matrix apart.
        same = ctx.matrix.symmetric and not torch.is_grad_enabled()
        transposed = ctx.matrix if same or not for_dense else ctx.matrix.t()
        return (
            None,
            ctx.matrix.pattern.dot(grad, dense) if for_value else None,
            transposed @ grad if for_dense else None,
        )


class _SDDMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(left, right)
        return _sddmm(pattern, left, right).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, for_left, for_right = ctx.needs_input_grad
        left, right = ctx.saved_tensors
        matrix = SparseMatrix(ctx.pattern, grad)
        return (
            None,
            matrix @ right if for_left else None,
            matrix.t() @ left if for_right else None,
        )

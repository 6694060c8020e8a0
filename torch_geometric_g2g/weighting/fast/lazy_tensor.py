"""Node features that are only computed if a model really looks at them.

Most models do nothing with their input but aggregate it and multiply it by a
weight matrix. Then ``X @ W`` can be a sparse product, and ``(A @ X) @ W`` can
be ``A @ (X @ W)``, which aggregates far fewer columns.
"""

from collections.abc import Callable
from itertools import filterfalse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear

from ...ops.sparse import SparseMatrix
from .dropout import dropout
from .switch import is_fast

_MIN_TRANSPOSED_WIDTH = 128


class LazyTensor(Tensor):
    """A matrix known by how to multiply it and how to compute it.

    Any operation without a rule below computes the matrix.
    """

    times: Callable[[Tensor], Tensor]
    compute: Callable[[], Tensor]
    sparse: SparseMatrix | None = None
    computed: Tensor | None = None
    version = 0

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _RULES and is_fast() and all(map(_is_intact, args)):
            out = _RULES[func](*args, **kwargs)
            if out is not None:
                return out
        return func(*materialize(args), **materialize(kwargs))


def _is_intact(x: Any) -> bool:
    """Sparse features stay valid beside their dense form until that is changed."""
    if not isinstance(x, LazyTensor) or x.computed is None:
        return True
    is_tracked = x.sparse is not None and not x.computed.is_inference()
    return is_tracked and x.computed._version == x.version


def _build_lazy_tensor(
    like: Tensor,
    shape: tuple[int, ...],
    times: Callable[[Tensor], Tensor],
    compute: Callable[[], Tensor],
) -> LazyTensor:
    # NaN makes any read that gets past `__torch_function__` obvious.
    placeholder = like.new_full((), torch.nan).expand(shape)
    out: Any = placeholder.as_subclass(LazyTensor)
    out.times, out.compute = times, compute
    return out


def to_lazy_tensor(x: SparseMatrix, dense: Tensor | None = None) -> Tensor:
    """Wraps sparse features as a dense tensor, which may exist already."""
    compute = x.to_dense if dense is None else lambda: dense
    out = _build_lazy_tensor(x.value, x.shape, x.__matmul__, compute)
    out.sparse = x
    return out


def get_sparse_form(x: Tensor) -> SparseMatrix | None:
    return x.sparse if isinstance(x, LazyTensor) and _is_intact(x) else None


def materialize(value: Any) -> Any:
    """Replaces deferred tensors, also in containers, by ordinary ones."""
    if isinstance(value, LazyTensor):
        if value.computed is None:
            value.computed = value.compute()
            value.version = (
                0 if value.computed.is_inference() else value.computed._version
            )
        return value.computed
    if type(value) in (tuple, list):
        return type(value)(map(materialize, value))
    if type(value) is dict:
        return {key: materialize(item) for key, item in value.items()}
    return value


def multiply_lazily(matrix: SparseMatrix, x: Tensor) -> Tensor:
    """Returns ``matrix @ x``, deferred if ``x`` is sparse or wide."""
    if not isinstance(x, LazyTensor) and x.size(1) <= 128:
        return matrix @ x
    return _build_lazy_tensor(
        matrix.value,
        (matrix.shape[0], x.size(1)),
        lambda w: matrix @ (x @ w),
        lambda: matrix @ materialize(x),
    )


def transpose_weight_storage(layer: nn.Module) -> None:
    """Lays out the layer's wide weight matrices as a sparse product reads them, which
    saves two copies of each in every step. Their values stay the same.
    """
    for module in layer.modules():
        if type(module) in (nn.Linear, Linear):
            for p in filterfalse(is_lazy, module.parameters()):
                if p.dim() == 2 and p.size(1) >= _MIN_TRANSPOSED_WIDTH:
                    p.data = p.data.t().contiguous().t()


def _matmul(x: Any = None, w: Any = None, **other: Any) -> Tensor | None:
    fits = (
        isinstance(x, LazyTensor)
        and not isinstance(w, LazyTensor)
        and not other
        and w.dim() == 2
        and w.layout == torch.strided
    )
    return x.times(w) if fits else None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    out = _matmul(input, weight.t())
    return out if out is None or bias is None else out + bias


def _dropout(
    input: LazyTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    if not training or p == 0:
        return input
    if inplace or input.sparse is None:
        return None
    return to_lazy_tensor(
        SparseMatrix(input.sparse.pattern, dropout(input.sparse.value, p))
    )


def _add(a: Any, b: Any, **other: Any) -> Tensor | None:
    if other or not isinstance(b, Tensor) or a.shape != b.shape:
        return None
    like = torch.empty((), dtype=a.dtype, device=a.device)
    return _build_lazy_tensor(
        like, a.shape, lambda w: a @ w + b @ w, lambda: materialize(a) + materialize(b)
    )


def _mul(a: Any, b: Any) -> Tensor | None:
    x, factor = (a, b) if isinstance(a, LazyTensor) else (b, a)
    if isinstance(factor, Tensor) and factor.shape not in ((), (1,)):
        return None
    like = torch.empty((), dtype=x.dtype, device=x.device)
    return _build_lazy_tensor(
        like, x.shape, lambda w: factor * (x @ w), lambda: factor * materialize(x)
    )


_METADATA = {
    Tensor.size,
    Tensor.dim,
    Tensor.__len__,
    Tensor.is_floating_point,
    *(
        getattr(Tensor, name).__get__
        for name in ('shape', 'ndim', 'dtype', 'device', 'layout')
    ),
}
_RULES: dict[Callable, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.dropout: _dropout,
    Tensor.matmul: _matmul,
    torch.matmul: _matmul,
    torch.mm: _matmul,
    Tensor.add: _add,
    Tensor.mul: _mul,
}

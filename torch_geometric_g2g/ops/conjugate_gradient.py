"""Solves sparse positive definite systems, with the implicit gradient."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .sparse import SparseMatrix

# Reading the residual waits for the device, so it is done periodically.
_CHECK_EVERY = {'cpu': 4}
_CHECK_EVERY_ELSEWHERE = 16


def solve(
    diagonal: Tensor,
    off_diagonal: SparseMatrix,
    rhs: Tensor,
    tolerance: float,
    max_steps: int,
) -> Tensor:
    """Solves ``(diag(diagonal) - off_diagonal) @ x = rhs``.

    The matrix is symmetric and positive definite. The gradient with respect
    to all three arguments costs one more solve.
    """
    # Jacobi preconditioning, applied once: the scaled diagonal is 1.
    scale = diagonal.rsqrt()
    matrix = off_diagonal.scale(scale, scale)
    return scale[:, None] * _Solve.apply(
        matrix, matrix.value, scale[:, None] * rhs, tolerance, max_steps
    )


def _iterate(
    matrix: SparseMatrix, rhs: Tensor, tolerance: float, max_steps: int
) -> Tensor:
    """Conjugate gradients for ``(I - matrix) @ x = rhs``.

    All columns share their step sizes, as one long vector. That takes a few
    more steps than separate ones, each at a fraction of the cost.
    """
    tiny = torch.finfo(rhs.dtype).tiny
    size = rhs.abs().max().clamp_min(tiny)
    residual = (rhs / size).flatten()
    x, direction = torch.zeros_like(residual), residual.clone()
    norm = residual.dot(residual)
    target = tolerance**2 * norm
    interval = _CHECK_EVERY.get(rhs.device.type, _CHECK_EVERY_ELSEWHERE)
    for step in range(1, max_steps + 1):
        image = direction - (matrix @ direction.view_as(rhs)).flatten()
        length = norm / direction.dot(image).clamp_min(tiny)
        x.addcmul_(direction, length)
        residual.addcmul_(image, length, value=-1)
        previous, norm = norm, residual.dot(residual)
        if step % interval == 0 and not norm > target:
            break
        direction = residual.addcmul(direction, norm / previous.clamp_min(tiny))
    else:
        warnings.warn(
            f'The Laplacian solve did not converge in {max_steps} '
            "steps. Raise 'max_steps' or 'ridge'",
            stacklevel=2,
        )
    return size * x.view_as(rhs)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: SparseMatrix, value: Tensor, rhs: Tensor, *limits: Any
    ) -> Tensor:
        x = _iterate(matrix, rhs, *limits)
        ctx.matrix, ctx.limits = matrix, limits
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, (x,) = ctx.matrix, ctx.saved_tensors
        adjoint = _Solve.apply(matrix, matrix.value, grad, *ctx.limits)
        return None, matrix.pattern.dot(adjoint, x), adjoint, None, None

"""Propagation of node values over a weighted graph."""

from torch import Tensor

from .sparse import SparseMatrix


class Smoother:
    r"""Rounds of :math:`h \gets (1 - t) \hat{A} h + t z`, with GCN's
    :math:`\hat{A}`.
    """

    def __init__(self, matrix: SparseMatrix) -> None:
        scale = (1 + matrix.sum_rows()).rsqrt()
        self.matrix, self.loop_weight = (
            matrix.scale(scale, scale),
            scale[:, None].square(),
        )

    def __call__(self, z: Tensor, rounds: int, teleport: float = 0) -> Tensor:
        out = z
        for _ in range(rounds):
            out = (self.matrix @ out).addcmul_(out, self.loop_weight)
            if teleport:
                out.lerp_(z, teleport)
        return out

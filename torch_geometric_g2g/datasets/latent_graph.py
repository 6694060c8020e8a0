import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.data import Data, InMemoryDataset

from ..learners.laplacian import LaplacianRegInner
from ..utils.validation import check_choice, check_counts

_MAX_NODES = 20_000


def _f1(z: Tensor) -> Tensor:
    return torch.cat([z.sum(1, keepdim=True), z[:, :1] - z[:, 1:]], 1)


def _f2(z: Tensor) -> Tensor:
    means = z.cumsum(1) / torch.arange(1, z.size(1) + 1, device=z.device)
    return torch.cos(math.pi * means)


# For two dimensions these are the paper's maps; they extend to any number.
_MAPS: dict[str, Callable[[Tensor], Tensor]] = {'f0': torch.clone, 'f1': _f1, 'f2': _f2}


class LatentGraph(InMemoryDataset):
    r"""The synthetic regression data of the paper's section 4.

    Latent points :math:`\mathbf{z}_i` are uniform in :math:`[0, 1]^p`. The
    true graph is complete, with weights :math:`\exp(-\|\mathbf{z}_i -
    \mathbf{z}_j\|^2 / 2\sigma^2)`, and each edge is observed with that
    probability. :math:`\sigma` makes :math:`n \log n` entries of the observed
    adjacency matrix non-zero on average. Inner labels are a sum of three bumps;
    the others solve equation 5 on the true graph with :math:`\lambda = 1`.

    Its one graph has :obj:`x`, :obj:`y`, :obj:`edge_index`, :obj:`pos` (the
    latent points), :obj:`true_adj` :obj:`[n, n]`, :obj:`sigma`, and four equal
    sets: :obj:`train_mask` (inner), :obj:`outer_mask`, :obj:`val_mask` and
    :obj:`test_mask` (unlabelled in the paper).

    Args:
        num_nodes (int): :math:`n`. (default: :obj:`256`)
        num_features (int): :math:`p`. (default: :obj:`2`)
        features (str): The map from :math:`\mathbf{z}` to :obj:`x`:
            :obj:`"f0"`, the identity; :obj:`"f1"`, linear; or :obj:`"f2"`,
            non-linear. (default: :obj:`"f0"`)
        seed (int): Fixes the graph. (default: :obj:`0`)
        transform (callable, optional): Applied at each access.
    """

    def __init__(
        self,
        num_nodes: int = 256,
        num_features: int = 2,
        features: str = 'f0',
        *,
        seed: int = 0,
        transform: Callable | None = None,
    ) -> None:
        super().__init__(None, transform)
        check_choice('features', features, *_MAPS)
        check_counts(4, num_nodes=num_nodes)
        check_counts(1, num_features=num_features)
        if num_nodes > _MAX_NODES:
            raise ValueError(
                f"'num_nodes' is {num_nodes:,}, and the true graph is complete: "
                f'it would need {100 * num_nodes**2 / 1e9:,.0f} GB to '
                f'build. Use at most {_MAX_NODES:,} nodes'
            )
        with torch.device('cpu'):
            data = _generate(
                num_nodes, num_features, torch.Generator().manual_seed(seed)
            )
        data.x = _MAPS[features](data.pos)
        self.data, self.slices = self.collate([data])


def _generate(n: int, p: int, generator: torch.Generator) -> Data:
    z = torch.rand(n, p, generator=generator)
    square = torch.cdist(z, z).square().fill_diagonal_(torch.inf)
    low, high = 1e-4, 1e2
    for _ in range(30):
        sigma = math.sqrt(low * high)
        true = torch.exp(-square / (2 * sigma**2))
        low, high = (sigma, high) if true.sum() < n * math.log(n) else (low, sigma)
    true = (true + true.t()) / 2
    drawn = torch.bernoulli(true, generator=generator).triu(1)

    role = torch.randperm(n, generator=generator) % 4
    bumps = torch.cdist(z, torch.rand(3, p, generator=generator))
    y = torch.exp(-bumps.square() / (2 * 0.2**2)).sum(1)
    y = y / y[role == 0].max()
    complete = square.isfinite().nonzero().t()
    solution = LaplacianRegInner(
        1.0, ridge=0, normalize=False, max_steps=10 * n + 1000
    )(y.double(), complete, role == 0, true[complete[0], complete[1]].double())
    return Data(
        edge_index=(drawn + drawn.t()).nonzero().t(),
        pos=z,
        y=y.where(role == 0, solution[:, 0].float()),
        true_adj=true,
        sigma=torch.tensor([sigma]),
        train_mask=role == 0,
        outer_mask=role == 1,
        val_mask=role == 2,
        test_mask=role == 3,
    )

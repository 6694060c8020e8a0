"""Algorithm 1 with the models and settings of the paper."""

import inspect
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv

from .data.labels import find_labelled_store, get_label_matrix, read_labels
from .data.masks import as_mask
from .learners.laplacian import LaplacianRegInner
from .parts import ObservedWeight, PairScorer
from .trainer import BilevelTrainer
from .transform import G2GTransform
from .utils.rng import fork_rng, resolve_seed
from .utils.validation import check_choice

# Where unobserved and observed pairs start, chosen on validation and unused nodes.
_FIRST_LOGITS = {'gcn': (-6.0, 0.0), 'laplacian': (-12.0, -3.0)}


class GCN(nn.Module):
    r"""The two-layer network of the paper's Appendix A,
    :math:`\mathbf{X}' = \phi(\mathbf{X} \mathbf{W}_1 + \mathbf{A} \mathbf{X}
    \mathbf{W}_2 + \mathbf{b})`, with Xavier initialisation. It returns logits:
    the softmax is part of the loss.

    Args:
        in_channels (int): The number of features.
        out_channels (int): The number of classes or targets.
        hidden_channels (int): The hidden size. (default: :obj:`128`)
    """

    def __init__(
        self, in_channels: int, out_channels: int, hidden_channels: int = 128
    ) -> None:
        super().__init__()
        self.conv1 = GraphConv(in_channels, hidden_channels)
        self.conv2 = GraphConv(hidden_channels, out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for p in self.parameters():
            (nn.init.xavier_uniform_ if p.dim() > 1 else nn.init.zeros_)(p)

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        x = self.conv1(x, edge_index, edge_weight).relu()
        return self.conv2(x, edge_index, edge_weight)


def trainer(
    data: Data,
    inner: Literal['gcn', 'laplacian'] = 'gcn',
    *,
    lam: float = 0.01,
    **overrides: Any,
) -> BilevelTrainer:
    r"""Returns a :class:`~torch_geometric_g2g.BilevelTrainer` that runs the
    paper's Algorithm 1. As in the paper, half of :obj:`data.val_mask` is its default
    :obj:`outer_mask`.

    Args:
        data (Data): The graph, which gives the model its sizes.
        inner (str): :obj:`"gcn"` or :obj:`"laplacian"`. (default: :obj:`"gcn"`)
        lam (float): The Laplacian's :math:`\lambda`. The paper uses 1 for
            PubMed. (default: :obj:`0.01`)
        **overrides: Arguments of :class:`~torch_geometric_g2g.BilevelTrainer`
            or :class:`~torch_geometric_g2g.G2GTransform` to change.
    """
    check_choice('inner', inner, 'gcn', 'laplacian')
    graph: dict[str, Any] = dict(
        hidden_channels=128,
        embedding_channels=128,
        pair_features=False,
        num_samples=1000,
        num_neighbors=0,
        top_k=10_000,
        retain='graph',
    )
    for name in set(overrides) & set(inspect.signature(G2GTransform).parameters):
        graph[name] = overrides.pop(name)

    adam = partial(torch.optim.Adam, fused=True)
    options: dict[str, Any] = dict(
        outer_steps=50,
        patience=25,
        warmup_steps=0,
        unroll_steps=10,
        hypergradient='unroll',
        warm_start=False,
        reshuffle=False,
        fallback=False,
        outer_optimizer=partial(adam, lr=0.003),
    )
    # The models are drawn from the seed, so that it fixes the whole run.
    with fork_rng(torch.device('cpu'), resolve_seed(overrides.get('seed'))):
        if inner == 'gcn':
            model: nn.Module = GCN(
                data.num_features, _count_out_channels(data, overrides.get('task'))
            )
            options.update(
                inner_steps=300,
                epochs=300,
                inner_optimizer=partial(adam, lr=0.06, weight_decay=5e-4),
            )
        else:
            model = LaplacianRegInner(
                lam, ridge=0, normalize=False, loss='cross_entropy'
            )
            options.update(inner_steps=100, inner_optimizer=partial(adam, lr=0.1))
        if not graph['pair_features']:
            sizes = graph['hidden_channels'], graph['embedding_channels']
            graph.setdefault(
                'scorer', PairScorer(ObservedWeight(*_FIRST_LOGITS[inner]), *sizes)
            )
        out = BilevelTrainer(G2GTransform(**graph), model, **{**options, **overrides})
    out._splits_validation = True
    return out


def _count_out_channels(data: Data, kind: Any) -> int:
    """Counts the classes without reading a label outside the masks."""
    y = get_label_matrix(find_labelled_store(data))
    masks = [
        as_mask(key, data[key], len(y), y.device).any(1)
        for key in ('train_mask', 'val_mask')
        if key in data
    ]
    allowed = (
        torch.stack(masks).any(0) if masks else y.new_ones(len(y), dtype=torch.bool)
    )
    return int(read_labels(y, allowed, kind, None)[0].columns[-1]) + 1

"""Models, scores and cheap alternatives for node labels."""

import copy
from functools import partial
from typing import Any

import scipy.sparse
import torch
import torch.nn.functional as F
from cases import IN_POOL, load
from common import Record, Run, build_held_out_transform, time_call
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import kneighbors_graph
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.transforms import GDC
from torch_geometric.utils import from_scipy_sparse_matrix, to_undirected

from torch_geometric_g2g import (
    BilevelTrainer,
    FitResult,
    G2GTransform,
    LaplacianRegInner,
)


class APPNP(nn.Module):
    def __init__(
        self,
        in_channels: int,
        hidden: int,
        layers: int,
        out_channels: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.mlp = gnn.MLP(
            [in_channels, hidden, out_channels], dropout=dropout, norm=None
        )
        self.propagate = gnn.APPNP(10, 0.1)

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        return self.propagate(self.mlp(x), edge_index, edge_weight)


class ResidualGCN(nn.Module):
    def __init__(
        self,
        in_channels: int,
        hidden: int,
        layers: int,
        out_channels: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.input, self.output = (
            nn.Linear(in_channels, hidden),
            nn.Linear(hidden, out_channels),
        )
        self.convs = nn.ModuleList(gnn.GCNConv(hidden, hidden) for _ in range(layers))
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(layers))
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        x = self.input(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + self.dropout(norm(conv(x, edge_index, edge_weight)).relu())
        return self.output(x)


def build_deep_sage(
    in_channels: int, hidden: int, layers: int, out_channels: int, dropout: float
) -> nn.Module:
    options = dict(norm='layer_norm', norm_kwargs={'mode': 'node'}, jk='cat')
    return gnn.GraphSAGE(in_channels, 32, 3, out_channels, **options)


MODELS = {
    'GCN': gnn.GCN,
    'GAT': partial(gnn.GAT, heads=8),
    'GIN': gnn.GIN,
    'GIN with BatchNorm': partial(gnn.GIN, norm='batch_norm'),
    'GraphSAGE': gnn.GraphSAGE,
    'APPNP': APPNP,
    'residual GCN': ResidualGCN,
    'deep GraphSAGE': build_deep_sage,
}


def make_model(name: str, data: Data, seed: int = 0) -> nn.Module:
    """One setting for all data: two layers, 64 hidden units, dropout 0.5."""
    torch.manual_seed(seed)
    if name == 'Laplacian':
        return LaplacianRegInner()
    width = 1 if data.y.is_floating_point() else int(data.y.max()) + 1
    return MODELS[name](data.num_features, 64, 2, width, dropout=0.5)


def score(
    out: Tensor, data: Data, mask: Tensor | None = None, auroc: bool = False
) -> float:
    """Accuracy, or R² for regression, in percent. By default on the test nodes."""
    mask = data.test_mask if mask is None else mask
    out, y = out[mask].cpu(), data.y[mask].cpu()
    if auroc:
        return 100 * roc_auc_score(y, out[:, 1] - out[:, 0])
    if y.is_floating_point():
        return 100 * float(1 - (out[:, 0] - y).square().mean() / y.var(correction=0))
    return 100 * float((out.argmax(1) == y).float().mean())


def fit(
    case: str,
    model: str,
    run: Run,
    transform: dict[str, Any] | None = None,
    **options: Any,
) -> tuple[Data, BilevelTrainer, FitResult, Record]:
    data = load(case, run)
    g2g = (
        build_held_out_transform if case in IN_POOL and not transform else G2GTransform
    )(**transform or {})
    trainer = run.trainer(make_model(model, data, run.seed), g2g, **options)
    result, seconds = time_call(lambda: trainer.fit(data))
    test = partial(score, data=data, auroc=options.get('metric') == 'auroc')
    record = {
        'G2G': test(trainer.predict(data)),
        'Control': test(result.given.out),
        'Used': result.uses_learned,
        'Seconds': seconds,
    }
    if given := result.num_kept + result.num_dropped:
        record['Edges'] = (result.num_kept + result.num_added) / given
    return data, trainer, result, record


def replace_edges(data: Data, edge_index: Tensor, weight: Tensor | None = None) -> Data:
    out = copy.copy(data)
    out.edge_index, out.edge_weight = edge_index, weight
    return out


def build_neighbor_graph(data: Data) -> Data:
    x = (
        data.x
        if (data.x != 0).float().mean() > 0.2
        else scipy.sparse.csr_matrix(data.x.numpy())
    )
    edges = from_scipy_sparse_matrix(kneighbors_graph(x, 10, metric='cosine'))[0]
    return replace_edges(data, to_undirected(edges))


def prune_edges(data: Data, share: float, jaccard: bool = False) -> Data:
    """Without a share of its least similar edges."""

    def similarity(i: Tensor, j: Tensor) -> Tensor:
        if not jaccard:
            return F.cosine_similarity(data.x[i], data.x[j])
        a, b = data.x[i] != 0, data.x[j] != 0
        return (a & b).sum(1) / (a | b).sum(1).clamp_min(1)

    values = torch.cat([similarity(*ends) for ends in data.edge_index.split(2000, 1)])
    limit = values.quantile(share)
    return replace_edges(
        data,
        data.edge_index[:, values > limit if limit < values.max() else values >= limit],
    )


def diffuse_edges(data: Data) -> Data | None:
    """PyG's GDC with its example's settings. It is dense, so for small graphs alone."""
    if data.num_nodes > 6000:
        return None
    out = GDC(
        diffusion_kwargs=dict(method='ppr', alpha=0.05),
        sparsification_kwargs=dict(method='topk', k=min(64, data.num_nodes), dim=0),
    )(Data(edge_index=data.edge_index, num_nodes=data.num_nodes))
    kept = out.edge_attr > 0
    return replace_edges(data, out.edge_index[:, kept], out.edge_attr[kept])

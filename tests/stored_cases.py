"""The fits that wrote the fixtures ``format{version}_{case}*``."""

import torch
from torch_geometric.nn import GCN, GraphSAGE, Sequential, global_mean_pool
from torch_geometric.transforms import RandomLinkSplit

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner
from torch_geometric_g2g.datasets import (
    hidden_graph_series,
    noisy_communities,
    noisy_groups,
    noisy_relations,
)


def build_graph_classifier():
    layers = [
        (GCN(6, 4, 2, 2), 'x, edge_index -> x'),
        (global_mean_pool, 'x, batch -> x'),
    ]
    return Sequential('x, edge_index, batch', layers)


CASES = {
    'node': (lambda: noisy_communities(120), lambda: GCN(16, 4, 2, 4)),
    'heterogeneous': (lambda: noisy_relations(72), LaplacianRegInner),
    'link': (
        lambda: RandomLinkSplit(is_undirected=True)(noisy_communities(80))[0],
        lambda: GCN(16, 4, 2, 4),
    ),
    'shared': (
        lambda: hidden_graph_series(24, num_nodes=14)[0],
        lambda: GraphSAGE(4, 4, 1, 1),
    ),
    'graph': (lambda: noisy_groups(12, noise=1), build_graph_classifier),
}


def build_trainer(case, **options):
    torch.manual_seed(0)
    return BilevelTrainer(
        G2GTransform(shared=case == 'shared'),
        CASES[case][1](),
        **dict(outer_steps=6, epochs=5, seed=0, fallback=False, device='cpu'),
        **options,
    )

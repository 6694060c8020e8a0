"""Learns from an ``adj_t`` and returns one: a ``SparseTensor`` if torch-sparse
is installed, and else a native sparse tensor.
"""

import torch
from torch_geometric.nn import GCN
from torch_geometric.transforms import ToSparseTensor

from torch_geometric_g2g import BilevelTrainer, EdgeWeighted, G2GTransform
from torch_geometric_g2g.datasets import noisy_communities

torch.manual_seed(0)
data = ToSparseTensor()(noisy_communities(500))
g2g, model = G2GTransform(), GCN(-1, 32, 2, 4)
print(BilevelTrainer(g2g, model, seed=0).fit(data))

learned = g2g(data)
out = EdgeWeighted(model)(learned.x, learned.adj_t)
accuracy = (out.argmax(1) == data.y)[data.test_mask].float().mean()
print(f'Test accuracy with a {type(learned.adj_t).__name__}: {accuracy:.1%}')

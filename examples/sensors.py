"""Learns one graph for all windows of some series, and forecasts with it."""

import torch
from torch_geometric.nn import GraphSAGE

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import hidden_graph_series

torch.manual_seed(0)
windows, true_edges = hidden_graph_series(600)

g2g = G2GTransform(shared=True)
trainer = BilevelTrainer(g2g, GraphSAGE(4, 16, 1, 1), outer_steps=30, epochs=10, seed=0)
result = trainer.fit(windows[:500], val=windows[500:])

graph = g2g(windows[0])  # Every window gets this edge_index and edge_weight.
print(f'Validation R²: {result.learned.metric:.1%}; control: {result.given.metric:.1%}')

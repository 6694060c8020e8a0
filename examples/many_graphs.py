"""Fits on some graphs, and serves others in batches."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import noisy_communities

torch.manual_seed(0)
whole = noisy_communities(2000, degree=300)
parts = map(whole.subgraph, torch.arange(2000).split(50))
graphs = [Data(part.x, part.edge_index, y=part.y) for part in parts]

trainer = BilevelTrainer(G2GTransform(), GCN(-1, 32, 2, 4), seed=0)
print(trainer.fit(DataLoader(graphs[:30], batch_size=8)))

for batch in DataLoader(graphs[30:], batch_size=5):
    learned = trainer.transform(batch)
    accuracy = (trainer.predict(learned).argmax(1) == batch.y).float().mean()
    print(f'{accuracy:.1%} on {len(learned.to_data_list())} unseen graphs')

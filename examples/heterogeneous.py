"""Learns which relation of a heterogeneous graph is of use."""

import torch
from torch_geometric.nn import GraphSAGE, to_hetero

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import noisy_relations

torch.manual_seed(0)
data = noisy_relations(600)
for kind in ('author', 'tag'):  # The model needs features. The transform does not.
    data[kind].x = torch.ones(data[kind].num_nodes, 1)

model = to_hetero(GraphSAGE(-1, 32, 2, 4), data.metadata())
trainer = BilevelTrainer(G2GTransform(), model, seed=0)
print(result := trainer.fit(data))

papers = data['paper']
for name, out in (('G2G', trainer.predict(data)), ('control', result.given.out)):
    accuracy = (out.argmax(1) == papers.y)[papers.test_mask].float().mean()
    print(f'Test accuracy, {name}: {accuracy:.1%}')

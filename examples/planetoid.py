"""Learns a graph for a citation network, and tests it beside the control."""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GAT, GCN, GIN
from torch_geometric.transforms import Compose

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    '--root', type=Path, default='data', help='the data folder, or its Planetoid folder'
)
parser.add_argument('--dataset', default='Cora', choices=['Cora', 'CiteSeer', 'PubMed'])
parser.add_argument(
    '--model', default='gcn', choices=['gcn', 'gat', 'gin', 'laplacian']
)
parser.add_argument('--seed', type=int, default=0)
args = parser.parse_args()


def unit_length(data: Data) -> Data:
    return data.update({'x': F.normalize(data.x)})


root = args.root if (args.root / args.dataset).is_dir() else args.root / 'Planetoid'
dataset = Planetoid(root, args.dataset, transform=unit_length)

torch.manual_seed(args.seed)
sizes = (dataset.num_features, 64, 2, dataset.num_classes)
model = {
    'gcn': lambda: GCN(*sizes, dropout=0.5),
    'gat': lambda: GAT(*sizes, dropout=0.5, heads=8),
    'gin': lambda: GIN(*sizes, dropout=0.5),
    'laplacian': LaplacianRegInner,
}[args.model]()

start = time.perf_counter()
g2g = G2GTransform()
trainer = BilevelTrainer(g2g, model, seed=args.seed)
result = trainer.fit(dataset)
print(f'{result}\nThe fit took {time.perf_counter() - start:.1f} s.')

dataset.transform = Compose([unit_length, g2g])
data = dataset[0]
for name, out in (('G2G', trainer.predict(data)), ('control', result.given.out)):
    accuracy = (out.argmax(1) == data.y)[data.test_mask].float().mean()
    print(f'Test accuracy, {name}: {accuracy:.1%}')

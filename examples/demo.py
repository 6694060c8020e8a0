"""Repairs a corrupted neighbour graph of scikit-learn's breast cancer data, which
took no part in pre-training.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import scale
from torch_geometric.data import Data
from torch_geometric.nn import GCN
from torch_geometric.utils import from_scipy_sparse_matrix

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import add_random_edges

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--figures', type=Path, help='an output directory for the plots')
args = parser.parse_args()

torch.manual_seed(0)
x, y = load_breast_cancer(return_X_y=True)
x = scale(x)
edge_index, _ = from_scipy_sparse_matrix(kneighbors_graph(x, 3))
data = Data(torch.tensor(x).float(), edge_index, y=torch.tensor(y))
data = add_random_edges(data, ratio=4.0)
data.train_mask, data.val_mask, test = torch.randperm(len(y)).tensor_split([100, 200])

g2g = G2GTransform()
trainer = BilevelTrainer(g2g, GCN(30, 64, 2, 2, dropout=0.5), seed=0)
result = trainer.fit(data)

print(f'{len(y):,} samples; four fifths of the given edges are random.\n\n{result}\n')
for name, out in (('G2G', trainer.predict(data)), ('control', result.given.out)):
    print(
        f'Test accuracy, {name}: {(out.argmax(1) == data.y)[test].float().mean():.1%}'
    )

if args.figures:
    from torch_geometric_g2g import plot

    args.figures.mkdir(parents=True, exist_ok=True)
    for name, ax in {
        'curves': plot.training_curves(result),
        'weights': plot.weights(g2g, data),
        'graphs': plot.before_and_after(g2g, data, color=data.y)[0],
    }.items():
        ax.figure.savefig(args.figures / f'demo_{name}.png', dpi=90)

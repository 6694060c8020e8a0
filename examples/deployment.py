"""From a pandas table to a prediction for a new row in another process."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_breast_cancer
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from torch_geometric_g2g import BilevelTrainer, EdgeWeighted, G2GTransform

table = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
labels = table.pop('target')
features = torch.tensor(((table - table.mean()) / table.std()).to_numpy()).float()
data = Data(features[:500], y=torch.tensor(labels.to_numpy()[:500]))


def train(model: torch.nn.Module, data: Data) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    for _ in range(60):
        optimizer.zero_grad()
        out, y = model(data)[data.train_mask], data.y[data.train_mask]
        torch.nn.functional.cross_entropy(out, y).backward()
        optimizer.step()
        scheduler.step()


def fit(directory: Path) -> None:
    torch.manual_seed(0)
    g2g, model = G2GTransform(), GraphSAGE(30, 32, 2, 2)
    trainer = BilevelTrainer(g2g, model, seed=0, train_fn=train)
    print(trainer.fit(data, inner_mask=range(350), val_mask=range(350, 500)))
    g2g.save(directory / 'g2g.pt')
    torch.save(model.state_dict(), directory / 'model.pt')


def serve(directory: Path) -> None:
    g2g, model = G2GTransform.load(directory / 'g2g.pt'), GraphSAGE(30, 32, 2, 2)
    model.load_state_dict(torch.load(directory / 'model.pt'))
    graph, index, weighted = (
        g2g(data),
        g2g.build_index(data),
        EdgeWeighted(model.eval()),
    )

    correct_count = 0
    for row, label in zip(features[500:], labels[500:], strict=True):
        edge_index, edge_weight = index.connect_nodes(row[None])
        out = weighted(
            torch.cat([graph.x, row[None]]),
            torch.cat([graph.edge_index, edge_index], 1),
            torch.cat([graph.edge_weight, edge_weight]),
        )
        correct_count += int(out[-1].argmax()) == label
    print(f'Accuracy on new rows: {correct_count / len(labels[500:]):.1%}')


if len(sys.argv) > 1:
    serve(Path(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as name:
        fit(Path(name))
        subprocess.run([sys.executable, __file__, name], check=True)

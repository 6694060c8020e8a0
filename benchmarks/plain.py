"""The baselines for speed: what one writes with stock PyG, torch and higher."""

import higher
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GINConv


def train(
    model: nn.Module, data: Data, epochs: int = 200, **inputs: Tensor
) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    model.train()
    for _ in range(epochs):
        optimizer.zero_grad()
        out = model(data.x, data.edge_index, **inputs)
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    return model.eval()


class Scorer(nn.Module):
    """Equations 6 and 7. Scores each undirected edge once."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.alpha = nn.Sequential(
            nn.Linear(in_channels, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.gamma = nn.Sequential(
            nn.Linear(width + 1, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, x: Tensor, pairs: Tensor) -> Tensor:
        h = self.alpha(x)
        gap = (h[pairs[0]] - h[pairs[1]]).square()
        return self.gamma(F.pad(gap, (0, 1), value=1)).sigmoid()[:, 0].repeat(2)


def outer_step(
    model: nn.Module, data: Data, width: int, lr: float, steps: int, unrolled: int
) -> None:
    """One step of Algorithm 1 on the edges of ``data``, which has no loops."""
    scorer = Scorer(data.num_features, width).to(data.x.device)
    outer = torch.optim.Adam(scorer.parameters(), lr=0.003)
    pairs = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    edge_index = torch.cat([pairs, pairs.flip(0)], 1)
    weight = scorer(data.x, pairs)
    current = weight.detach()

    def scale(layer: nn.Module, args: tuple, messages: Tensor) -> Tensor:
        factor = F.pad(
            current, (0, len(messages) - len(current)), value=1
        )  # GAT adds loops.
        return messages * factor.view(-1, *[1] * (messages.dim() - 1))

    def loss(net: nn.Module, mask: Tensor) -> Tensor:
        return F.cross_entropy(net(data.x, edge_index, current)[mask], data.y[mask])

    for layer in model.modules():
        if isinstance(layer, (GATConv, GINConv)):
            layer.register_message_forward_hook(scale)
    model.train().reset_parameters()
    inner = torch.optim.Adam(model.parameters(), lr=lr, weight_decay=5e-4)
    for _ in range(steps - unrolled):
        inner.zero_grad()
        loss(model, data.train_mask).backward()
        inner.step()
    current = weight
    with higher.innerloop_ctx(model, inner) as (net, optimizer):
        for _ in range(unrolled):
            optimizer.step(loss(net, data.train_mask))
        loss(net, data.val_mask).backward()
    assert scorer.gamma[0].weight.grad is not None, (
        'the weights did not reach the model'
    )
    outer.step()

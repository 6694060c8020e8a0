"""The graphs on which the shipped scorer is pre-trained."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import breadth_first_order
from sklearn.datasets import load_digits
from torch_geometric.data import Data
from torch_geometric.datasets import Actor, Amazon, CitationFull, Coauthor, WebKB
from torch_geometric.io import read_npz
from torch_geometric.utils import (
    remove_self_loops,
    to_scipy_sparse_matrix,
    to_undirected,
)

from torch_geometric_g2g.datasets import noisy_communities


def digits(root: Path) -> Data:
    x, y = load_digits(return_X_y=True)
    return Data(torch.tensor(x).float(), y=torch.tensor(y))


# Each relation group with the number of samples that it gives.
FAMILIES: dict[str, tuple[Callable[[Path], Data], int]] = {
    'DBLP': (lambda root: CitationFull(root / 'CitationFull', 'DBLP')[0], 3),
    'UAI': (lambda root: read_npz(root / 'Pool' / 'uai.npz'), 1),
    'Facebook': (lambda root: read_npz(root / 'Pool' / 'facebook.npz'), 2),
    'ACM': (lambda root: read_npz(root / 'Pool' / 'acm.npz'), 1),
    'Photo': (lambda root: Amazon(root / 'Amazon', 'Photo')[0], 1),
    'Physics': (lambda root: Coauthor(root / 'Coauthor', 'Physics')[0], 1),
    'Actor': (lambda root: Actor(root / 'Actor')[0], 1),
    'Wisconsin': (lambda root: WebKB(root / 'WebKB', 'Wisconsin')[0], 1),
    'digits': (digits, 1),
}
# Other benchmarks use these graphs, or the same papers.
BENCHMARKED = ('ACM', 'Photo', 'Physics', 'Actor', 'Wisconsin', 'digits')


def sample(data: Data, size: int, rng: np.random.Generator) -> Data:
    """Balls of up to 60 nodes around random ones, which keep the local structure."""
    data = Data(data.x, data.edge_index, y=data.y)
    if data.num_nodes <= 1.5 * size:
        return data
    adjacency = sp.csr_matrix(
        to_scipy_sparse_matrix(data.edge_index, None, data.num_nodes)
    )
    taken = np.zeros(data.num_nodes, bool)
    while taken.sum() < size:
        taken[
            breadth_first_order(adjacency, rng.integers(len(taken)), False, False)[:60]
        ] = True
    return data.subgraph(torch.from_numpy(taken))


def _undirected(data: Data, ends: torch.Tensor) -> Data:
    data.edge_index = to_undirected(
        remove_self_loops(ends)[0], num_nodes=data.num_nodes
    )
    return data


def generate_topics(rng: np.random.Generator) -> Data:
    """Bags of words, with edges inside small groups that mostly share a class."""
    size, classes, words = (
        int(rng.integers(600, 2000)),
        int(rng.integers(3, 10)),
        int(rng.integers(300, 1500)),
    )
    group = torch.randint(size // int(rng.integers(15, 60)), (size,)).sort()[0]
    y = torch.randint(classes, (size,))[group].where(
        torch.rand(size) < rng.uniform(0.8, 0.95), torch.randint(classes, (size,))
    )
    logits = (
        torch.randn(words)
        + rng.uniform(0.4, 0.9) * torch.randn(classes, words)[y]
        + rng.uniform(0.4, 1) * torch.randn(size, words)[group]
    )
    x = torch.zeros(size, words).scatter_(
        1, logits.softmax(1).multinomial(int(rng.integers(10, 40))), 1.0
    )
    source = (torch.rand(size) ** -0.6).multinomial(
        int(size * rng.uniform(1.5, 4)), True
    )
    start = torch.searchsorted(group, group)
    local = (
        start[source]
        + (torch.rand(len(source)) * group.bincount()[group[source]]).long()
    )
    others = torch.randint(size, (len(source), 8))
    far = others.gather(
        1, (y[others] == y[source, None]).float().argmax(1, keepdim=True)
    )[:, 0]
    return _undirected(
        Data(x, y=y),
        torch.stack([source, local.where(torch.rand(len(source)) < 0.75, far)]),
    )


def generate_communities(rng: np.random.Generator) -> Data:
    data = noisy_communities(
        int(rng.integers(150, 1500)),
        num_classes=int(rng.integers(2, 9)),
        num_features=int(rng.choice([6, 16, 64])),
        degree=rng.uniform(4, 25),
        noise=rng.uniform(0, 0.25),
        separation=rng.uniform(0.7, 3),
        seed=int(rng.integers(2**31)),
    )
    return Data(data.x, data.edge_index, y=data.y)


def generate_spatial(rng: np.random.Generator) -> Data:
    """Nearby points, where a label depends on the features of the neighbours."""
    size = int(rng.integers(500, 1500))
    pos, k = torch.rand(size, 2), int(rng.integers(3, 9))
    near = torch.cdist(pos, pos).topk(k + 1, largest=False).indices[:, 1:]
    x = torch.randn(size, int(rng.integers(3, 12)))
    x = torch.eye(x.size(1))[x.argmax(1)] if rng.random() < 0.5 else x
    data = _undirected(
        Data(x), torch.stack([torch.arange(size).repeat_interleave(k), near.flatten()])
    )
    source, target = data.edge_index
    aggregated = torch.zeros_like(x).index_add(0, target, (x - x.mean(0))[source])
    data.y = (aggregated @ torch.randn(x.size(1), int(rng.integers(2, 4)))).argmax(1)
    return data


def generate_opposite_classes(rng: np.random.Generator) -> Data:
    """Every edge joins two given classes, so that neighbours are evidence."""
    data = generate_communities(rng)
    classes, (source, target) = int(data.y.max()) + 1, data.edge_index
    return _undirected(
        data,
        torch.stack([source, (target + 1) % (data.num_nodes // classes * classes)])[
            :, source < target
        ],
    )


def table(rng: np.random.Generator) -> Data:
    """No edges: clusters of a few latent dimensions, among useless columns."""
    size, classes, latent = (
        int(rng.integers(150, 1200)),
        int(rng.integers(2, 8)),
        int(rng.integers(3, 10)),
    )
    cluster = torch.randint(2 * classes, (size,))
    z = rng.uniform(1, 2) * torch.randn(2 * classes, latent)[cluster] + torch.randn(
        size, latent
    )
    x = (z @ torch.randn(latent, int(rng.integers(8, 50))) / latent**0.5).tanh()
    return Data(x + 0.3 * torch.randn_like(x), y=cluster % classes)


GENERATORS = {
    generate_topics: 3,
    generate_communities: 3,
    generate_spatial: 4,
    generate_opposite_classes: 1,
    table: 4,
}


def graphs(root: Path, without: tuple[str, ...] = (), size: int = 1800) -> list[Data]:
    rng, found = np.random.default_rng(0), []
    torch.manual_seed(0)
    for generate, count in GENERATORS.items():
        found += [generate(rng) for _ in range(count)]
    for name, (load, count) in FAMILIES.items():
        if name not in without:
            data = load(root)
            found += [sample(data, size, rng) for _ in range(count)]
    return found

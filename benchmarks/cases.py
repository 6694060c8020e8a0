"""The benchmarks' data sets. Each case maps ``(root, seed)`` to a ``Data``."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from common import Run
from scipy.sparse.csgraph import connected_components
from sklearn import datasets as tables
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch_geometric.data import Data
from torch_geometric.datasets import (
    Actor,
    Amazon,
    AttributedGraphDataset,
    Coauthor,
    HeterophilousGraphDataset,
    Planetoid,
    WebKB,
)
from torch_geometric.utils import from_scipy_sparse_matrix, index_to_mask, to_undirected

from torch_geometric_g2g.datasets import (
    add_random_edges,
    noisy_communities,
    remove_random_edges,
)

Case = Callable[[Path, int], Data]


def normalized(data: Data) -> Data:
    """Scales each bag of words to unit length, for model and control alike."""
    data.x = F.normalize(data.x, out=data.x)
    return data


def set_split(data: Data, train: object, val: object, test: object = None) -> Data:
    """Sets the masks from node ids. By default all other nodes are tested."""

    def mask(index: object) -> torch.Tensor:
        return index_to_mask(torch.as_tensor(index), data.num_nodes)

    data.train_mask, data.val_mask = mask(train), mask(val)
    rest = ~(data.train_mask | data.val_mask)
    data.test_mask = rest if test is None else mask(test)
    return data


def load_planetoid(name: str, root: Path, seed: int = 0) -> Data:
    return normalized(Planetoid(root / 'Planetoid', name)[0])


def load_noisy(name: str, root: Path, seed: int) -> Data:
    return add_random_edges(load_planetoid(name, root), 1.0, seed=seed)


def load_thinned(name: str, share: float, root: Path, seed: int) -> Data:
    return remove_random_edges(load_planetoid(name, root), share, seed=seed)


def load_metattack(name: str, root: Path, seed: int) -> Data:
    directory = root / 'Metattack'
    raw = np.load(directory / f'{name}.npz')
    adj, x = (
        sp.csr_matrix(
            (raw[f'{key}_data'], raw[f'{key}_indices'], raw[f'{key}_indptr']),
            raw[f'{key}_shape'],
        )
        for key in ('adj', 'attr')
    )
    _, component = connected_components(adj, directed=False)
    keep = component == np.bincount(component).argmax()
    attacked = sp.load_npz(directory / f'{name}_meta_adj_0.25.npz')
    data = Data(
        x=torch.tensor(x[keep].toarray()).float(),
        edge_index=from_scipy_sparse_matrix(attacked)[0],
        y=torch.tensor(raw['labels'][keep]).long(),
    )
    split = json.loads((directory / f'{name}_prognn_splits.json').read_text())
    return set_split(
        normalized(data), split['idx_train'], split['idx_val'], split['idx_test']
    )


def table(name: str, size: int, root: Path, seed: int) -> Data:
    """``size`` nodes each for the inner, outer and selection sets."""
    x, y = getattr(tables, f'load_{name}')(return_X_y=True)
    split = partial(train_test_split, random_state=seed)
    train, rest = split(np.arange(len(y)), train_size=size, stratify=y)
    val, _ = split(rest, train_size=2 * size, stratify=y[rest])
    x = torch.tensor(StandardScaler().fit_transform(x)).float()
    return set_split(Data(x=x, y=torch.tensor(y)), train, val)


def load_blogcatalog(root: Path, seed: int = 0) -> Data:
    data = AttributedGraphDataset(root / 'Attributed', 'BlogCatalog')[0]
    split = json.loads((root / 'Attributed' / 'blogcatalog_split.json').read_text())
    data.x = data.x.to_dense()
    return set_split(normalized(data), split['train'], split['val'], split['test'])


def load_minesweeper(root: Path, seed: int) -> Data:
    data = HeterophilousGraphDataset(root / 'Heterophilous', 'Minesweeper')[0]
    for key in ('train_mask', 'val_mask', 'test_mask'):
        data[key] = data[key][:, seed % 10]
    return data


def load_heterophilous(name: str, root: Path, seed: int) -> Data:
    """The seed picks one of the ten public splits."""
    data = (Actor(root / name) if name == 'Actor' else WebKB(root / 'WebKB', name))[0]
    for key in ('train_mask', 'val_mask', 'test_mask'):
        data[key] = data[key][:, seed % 10]
    return normalized(data)


def load_with_class_split(name: str, root: Path, seed: int = 0) -> Data:
    """20 training and 30 validation nodes from each class."""
    data = (
        Amazon(root / 'Amazon', name)
        if name == 'Photo'
        else Coauthor(root / 'Coauthor', name)
    )[0]
    rng = np.random.default_rng(seed)
    drawn = np.stack(
        [
            rng.permutation(np.flatnonzero(data.y == label))[:50]
            for label in data.y.unique()
        ]
    )
    return set_split(normalized(data), drawn[:, :20].ravel(), drawn[:, 20:].ravel())


def load_county(root: Path, seed: int) -> Data:
    raw = np.load(root / 'County' / 'election2016.npz')
    x = torch.tensor(StandardScaler().fit_transform(raw['x'])).float()
    data = Data(
        x=x,
        edge_index=torch.tensor(raw['edge_index']).long(),
        y=torch.tensor(raw['y']).float(),
    )
    known = np.flatnonzero(~np.isnan(raw['y']))
    known = np.random.default_rng(seed).permutation(known)
    tenth = len(known) // 10
    return set_split(data, *np.split(known, [tenth, 2 * tenth]))


GENERATED = ('bipartite', 'dense', 'featureless', '99:1 classes')


def generated(name: str, root: Path, seed: int) -> Data:
    """Two classes on a good graph that is unlike a citation network."""
    options = dict(num_classes=2, separation=0.5, noise=0.1, seed=seed)
    if name == 'dense':
        return noisy_communities(1000, degree=150, **{**options, 'noise': 0.9})
    data = noisy_communities(
        5000 if name == '99:1 classes' else 1500, degree=6, **options
    )
    source, target = data.edge_index
    if name == 'bipartite':
        data.edge_index = to_undirected(
            torch.stack([source, target ^ 1])[
                :, (source < target) & (source % 2 == target % 2)
            ]
        )
        return data
    # A label is a property of the node's surroundings.
    values = (
        source.bincount(minlength=data.num_nodes).float()
        if name == 'featureless'
        else data.x[:, 0]
    )
    aggregated = torch.zeros_like(values).index_add(
        0, target, values[source]
    ) / target.bincount(minlength=len(values)).clamp_min(1)
    if name == 'featureless':
        data.x = torch.ones(len(values), 1)
    data.y = (
        aggregated > aggregated.quantile(0.99 if name == '99:1 classes' else 0.5)
    ).long()
    return data


CITATIONS = ('Cora', 'CiteSeer', 'PubMed')
CASES: dict[str, Case] = {
    **{name: partial(load_planetoid, name) for name in CITATIONS},
    **{f'{name}-noise': partial(load_noisy, name) for name in CITATIONS},
    **{
        f'{name}-metattack': partial(load_metattack, name.lower())
        for name in CITATIONS[:2]
    },
    **{f'{name}-no-graph': partial(load_thinned, name, 1.0) for name in CITATIONS[:2]},
    'Cora-quarter': partial(load_thinned, 'Cora', 0.75),
    'digits': partial(table, 'digits', 50),
    'wine': partial(table, 'wine', 10),
    'cancer': partial(table, 'breast_cancer', 10),
    'Wisconsin': partial(load_heterophilous, 'Wisconsin'),
    'Actor': partial(load_heterophilous, 'Actor'),
    'Photo': partial(load_with_class_split, 'Photo'),
    'County': load_county,
}
OTHERS: dict[str, Case] = {
    'BlogCatalog': load_blogcatalog,
    'Minesweeper': load_minesweeper,
    'Physics': partial(load_with_class_split, 'Physics'),
    **{name: partial(generated, name) for name in GENERATED},
}
# The shipped prior was trained on these, so their rows use one that was not.
IN_POOL = ('digits', 'Wisconsin', 'Actor', 'Photo', 'Physics')


def load(name: str, run: Run) -> Data:
    if run.tiny and name not in GENERATED:
        data = noisy_communities(150, num_classes=2)
        data.test_mask[::3] = False
        return data
    return {**CASES, **OTHERS}[name](run.root, run.seed)

"""The corruptions that pre-training learns to undo."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import to_undirected

from .corruption import (
    add_random_edges,
    get_undirected_pairs,
    remove_random_edges,
    replace_pairs,
)


def _draw_uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _draw_seed() -> int:
    return int(torch.randint(2**31, ()))


def add_misleading_edges(
    data: Data, ratio: float, *, alike: bool = False, seed: int = 0
) -> Data:
    r"""Returns an undirected, unweighted copy of :obj:`data` with edges added
    between nodes of different labels.

    Args:
        data (Data): One graph, with :obj:`x` and a class for each node.
        ratio (float): Edges to add, as a multiple of the edges it has.
        alike (bool): Picks each new neighbour as the most similar of 50 random
            nodes, and not as the least similar of 3. (default: :obj:`False`)
        seed (int): Fixes the choice. (default: :obj:`0`)
    """
    pairs, generator = get_undirected_pairs(data), torch.Generator().manual_seed(seed)
    z, size = F.normalize(data.x.to_dense().flatten(1).float()), data.num_nodes
    drawn = torch.randint(
        size,
        (round(ratio * pairs.size(1)), 51 if alike else 4),
        generator=generator,
        device='cpu',
    ).to(pairs.device)
    added = []
    for part in drawn.split(max(2**22 // (drawn.size(1) * z.size(1)), 1)):
        source, others = part[:, 0], part[:, 1:]
        cosine = (z[others] @ z[source, :, None])[..., 0]
        differs = data.y.view(size, -1)[others, 0] != data.y.view(size, -1)[source, :1]
        best = (
            (cosine if alike else -cosine)
            .masked_fill(~differs, -2)
            .argmax(1, keepdim=True)
        )
        added.append(
            torch.stack([source, others.gather(1, best)[:, 0]])[:, differs.any(1)]
        )
    return replace_pairs(data, torch.cat([pairs, *added], 1))


def _add_poisoning_attack(data: Data) -> Data:
    """A few nodes, the ``attacked_nodes``, each get several edges to unlike nodes of
    one wrong class. Such edges are mutually consistent, as random ones do not.
    """
    pairs, size, y = get_undirected_pairs(data), data.num_nodes, data.y.flatten()
    attacked_nodes = torch.randperm(size)[: int(_draw_uniform(0.05, 0.2) * size)]
    wrong = y[torch.randint(size, attacked_nodes.shape)]
    count = int(_draw_uniform(0.1, 0.35) * pairs.size(1))
    drawn = torch.rand(len(attacked_nodes)).square().multinomial(count, True)
    order = y.argsort()
    start, stop = (
        torch.searchsorted(y[order], wrong[drawn, None], right=right)
        for right in (False, True)
    )
    others = order[start + (torch.rand(count, 2) * (stop - start)).long()]
    z, source = F.normalize(data.x.to_dense().flatten(1).float()), attacked_nodes[drawn]
    cosine = torch.stack([torch.linalg.vecdot(z[source], z[j]) for j in others.t()], 1)
    added = torch.stack([source, others.gather(1, cosine.argmin(1, True))[:, 0]])
    out = replace_pairs(
        data, torch.cat([pairs, added[:, y[source] != wrong[drawn]]], 1)
    )
    out.attacked_nodes = attacked_nodes
    return out


def _degrade_features(data: Data) -> Data:
    out, x = copy.copy(data), data.x.to_dense().float()
    if (x == 0).float().mean() > 0.7:
        out.x = x * (torch.rand_like(x) < _draw_uniform(0.15, 0.6))
    else:
        out.x = x + _draw_uniform(0.5, 2) * x.std(0) * torch.randn_like(x)
    return out


def _remove_features(data: Data) -> Data:
    return Data(edge_index=data.edge_index, y=data.y, num_nodes=data.num_nodes)


def _make_bipartite(
    data: Data, noise: float, typed: bool
) -> tuple[Data | HeteroData, Tensor]:
    """Joins nodes to featureless copies of some of their neighbours. With types,
    a second relation joins each to one of a few hubs, which mostly go by label.
    """
    size, count = data.num_nodes, int(data.num_nodes * _draw_uniform(0.4, 1))
    source, target = data.edge_index
    target = torch.randperm(size)[target]
    true = [torch.stack([source, target])[:, target < count]]
    sizes = [count, 1 + int(4 * 20 ** _draw_uniform(0, 1))][: 1 + typed]
    if typed:
        rank = (
            data.y.view(size, -1)[:, 0].argsort().argsort() / size * sizes[1]
        ).long()
        hub = rank.where(
            torch.rand(size) < _draw_uniform(0.5, 0.9), torch.randint(sizes[1], (size,))
        )
        true.append(torch.stack([torch.arange(size), hub]))
    out, start = HeteroData(), size
    out['node'].update(dict(x=data.x, num_nodes=size))
    for name, node_count, edges in zip(('copy', 'hub'), sizes, true, strict=False):
        random = [
            torch.randint(n, (int(noise * edges.size(1)),)) for n in (size, node_count)
        ]
        out[name].num_nodes = node_count
        out['node', 'to', name].edge_index = torch.cat([edges, torch.stack(random)], 1)
        out[name, 'rev_to', 'node'].edge_index = out[
            'node', 'to', name
        ].edge_index.flip(0)
        edges[1] += start
        start += node_count
    if typed:
        return out, torch.cat(true, 1)
    edges = out['node', 'to', 'copy'].edge_index + torch.tensor([[0], [size]])
    return Data(edge_index=to_undirected(edges), num_nodes=start), true[0]


def generate_corruptions(data: Data) -> Iterator[tuple[Data | HeteroData, Tensor]]:
    """Yields ``data`` and random corruptions of it, each with its true pairs."""
    if data.edge_index is None or data.num_edges == 0:
        bare = Data(data.x, y=data.y)
        none = data.y.new_empty(2, 0, dtype=torch.long)
        yield from ((bare, none), (_degrade_features(bare), none))
        return
    clean = replace_pairs(data, true := get_undirected_pairs(data))

    def add_noise(graph: Data, low: float = 0.3, high: float = 1.6) -> Data:
        return add_random_edges(graph, _draw_uniform(low, high), seed=_draw_seed())

    def remove_edges(low: float, high: float) -> Data:
        return remove_random_edges(clean, _draw_uniform(low, high), seed=_draw_seed())

    # Many graphs have only a few edges a node.
    sparse = remove_edges(
        *[max(1 - _draw_uniform(1.3, 2.5) * data.num_nodes / true.size(1), 0.2)] * 2
    )
    graphs = [
        clean,
        sparse,
        add_noise(clean, 0.03, 0.15),
        add_noise(clean),
        add_noise(sparse),
        remove_edges(0.5, 0.85),
    ]
    graphs.append(add_noise(remove_edges(0.6, 0.9), 3, 9))
    if data.x is not None:
        graphs += [
            _degrade_features(clean),
            _degrade_features(sparse),
            _degrade_features(add_noise(sparse)),
            Data(data.x, y=data.y),
        ]
        graphs.append(Data(_degrade_features(clean).x, y=data.y))
        graphs += [_remove_features(clean), _remove_features(add_noise(clean))]
        if not data.y.is_floating_point():
            graphs += [
                add_misleading_edges(
                    sparse, _draw_uniform(0.15, 0.5), seed=_draw_seed()
                ),
                add_misleading_edges(
                    clean, _draw_uniform(0.03, 0.2), alike=True, seed=_draw_seed()
                ),
                _add_poisoning_attack(sparse),
                _add_poisoning_attack(_degrade_features(sparse)),
            ]
    yield from ((graph, true) for graph in graphs)
    for typed, graph in ((True, sparse), (False, clean)):
        for noise in (0, _draw_uniform(0.3, 1.3)):
            yield _make_bipartite(graph, noise, typed)

"""Generated data with several relations, with graph labels, and with samples."""

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import coalesce, to_undirected

from ..utils.rng import fork_rng
from .communities import noisy_communities
from .corruption import add_random_edges

_CPU = torch.device('cpu')


def noisy_relations(num_nodes: int, *, seed: int = 0) -> HeteroData:
    r"""Returns papers in four classes, with a useful and a useless relation.

    An :obj:`"author"` writes papers of one class, four times out of five. A
    :obj:`"tag"` is on random papers. Only papers have features, labels and masks,
    and each relation has its reverse.

    Args:
        num_nodes (int): The number of papers.
        seed (int): Fixes the graph. (default: :obj:`0`)
    """
    papers, data = noisy_communities(num_nodes, separation=1.5, seed=seed), HeteroData()
    data['paper'].update({k: v for k, v in papers if k != 'edge_index'})
    count = 4 * max(num_nodes // 12, 1)
    with fork_rng(_CPU, seed), _CPU:
        paper = torch.arange(num_nodes).repeat(3)
        for kind, name, purity in (('author', 'by', 0.8), ('tag', 'has', 0.0)):
            other = torch.randint(count, paper.shape)
            other += (papers.y[paper] - other % 4) * (torch.rand(len(paper)) < purity)
            edges = coalesce(torch.stack([paper, other]))
            data[kind].num_nodes = count
            data['paper', name, kind].edge_index = edges
            data[kind, f'rev_{name}', 'paper'].edge_index = edges.flip(0)
    return data


def noisy_groups(num_graphs: int, *, noise: float = 3.0, seed: int = 0) -> list[Data]:
    r"""Returns graphs of 24 nodes whose label is in their true edges.

    Each node has one of six colours, as one-hot :obj:`x` with a little noise. True
    edges join nodes of one colour: into a path in class 0, and a star in class 1.

    Args:
        num_graphs (int): The number of graphs.
        noise (float): Random edges to add, as a multiple of the true ones.
            (default: :obj:`3.0`)
        seed (int): Fixes the graphs. (default: :obj:`0`)
    """
    graphs = []
    with fork_rng(_CPU, seed), _CPU:
        for number in range(num_graphs):
            groups, label = torch.randperm(24).view(6, 4), number % 2
            ends = torch.stack(
                [groups[:, [0, 0, 0] if label else [0, 1, 2]], groups[:, 1:]]
            )
            x = torch.eye(6)[groups.flatten().argsort() // 4] + 0.1 * torch.randn(24, 6)
            graph = Data(x, to_undirected(ends.flatten(1)), y=torch.tensor([label]))
            graphs.append(
                add_random_edges(graph, noise, seed=seed * num_graphs + number)
            )
    return graphs


def hidden_graph_series(
    num_samples: int, *, num_nodes: int = 30, seed: int = 0
) -> tuple[list[Data], Tensor]:
    r"""Returns windows of series that follow their neighbours in a hidden graph,
    and that graph's :obj:`edge_index`.

    A window has the last four values of each node as :obj:`x` :obj:`[N, 4]`, the
    next as :obj:`y` :obj:`[N, 1]`, and no edges.

    Args:
        num_samples (int): The number of windows, in the order of time.
        num_nodes (int): The number of series. (default: :obj:`30`)
        seed (int): Fixes the data. (default: :obj:`0`)
    """
    with fork_rng(_CPU, seed), _CPU:
        nodes = torch.arange(num_nodes).repeat(2)
        others = (nodes + torch.randint(1, num_nodes, nodes.shape)) % num_nodes
        source, target = edge_index = to_undirected(torch.stack([nodes, others]))
        values = torch.randn(num_samples + 4, num_nodes)
        for now, before in zip(values[1:], values, strict=False):
            aggregated = now.new_zeros(num_nodes).index_add(0, target, before[source])
            now += 0.2 * before + 0.7 * aggregated / target.bincount()
    windows = values.unfold(0, 5, 1)
    return [
        Data(window[:, :4].clone(), y=window[:, 4:].clone()) for window in windows
    ], edge_index

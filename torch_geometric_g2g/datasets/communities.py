"""A generated graph with classes, on which to try graph learning."""

import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected


def noisy_communities(
    num_nodes: int,
    *,
    num_classes: int = 4,
    num_features: int = 16,
    degree: float = 10,
    noise: float = 0.75,
    separation: float = 2.0,
    label_share: float = 0.4,
    seed: int = 0,
) -> Data:
    r"""Returns a graph whose edges join nodes of one class, or are random.

    Features are a class's centre plus standard normal noise.

    Args:
        num_nodes (int): The number of nodes.
        num_classes (int): The number of classes. (default: :obj:`4`)
        num_features (int): The number of features. (default: :obj:`16`)
        degree (float): The average degree. (default: :obj:`10`)
        noise (float): The share of edges that are uniformly random.
            (default: :obj:`0.75`)
        separation (float): The length of each class's centre.
            (default: :obj:`2.0`)
        label_share (float): The share of nodes in :obj:`train_mask` and
            :obj:`val_mask`, half in each. The rest are in :obj:`test_mask`.
            (default: :obj:`0.4`)
        seed (int): Fixes the graph. (default: :obj:`0`)
    """
    generator = torch.Generator().manual_seed(seed)
    with torch.device('cpu'):
        y = torch.arange(num_nodes) % num_classes
        centers = torch.randn(num_classes, num_features, generator=generator)
        centers *= separation / centers.norm(dim=1, keepdim=True)
        x = torch.randn(num_nodes, num_features, generator=generator).add_(centers[y])

        count = round(num_nodes * degree / 2)
        ends = torch.randint(num_nodes, (2, count), generator=generator)
        source, target = ends[:, round(noise * count) :]
        target += source % num_classes - target % num_classes
        ends = ends[:, (ends[0] != ends[1]) & (ends[1] < num_nodes)]

        entry_index = torch.randperm(num_nodes, generator=generator) / num_nodes
        return Data(
            x,
            to_undirected(ends, num_nodes=num_nodes),
            y=y,
            train_mask=entry_index < label_share / 2,
            val_mask=(entry_index >= label_share / 2) & (entry_index < label_share),
            test_mask=entry_index >= label_share,
        )

"""Generated graphs, and ways to corrupt a given one."""

from .communities import noisy_communities
from .corruption import add_random_edges, remove_random_edges
from .generators import hidden_graph_series, noisy_groups, noisy_relations
from .latent_graph import LatentGraph
from .pretraining_corruptions import add_misleading_edges

__all__ = [
    'LatentGraph',
    'add_misleading_edges',
    'add_random_edges',
    'hidden_graph_series',
    'noisy_communities',
    'noisy_groups',
    'noisy_relations',
    'remove_random_edges',
]

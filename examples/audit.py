"""Plants a few random edges, and finds them without any label."""

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.datasets import add_random_edges, noisy_communities

data = add_random_edges(noisy_communities(1000, noise=0), ratio=0.05)
edge_index, suspicion = G2GTransform.pretrained().audit(data)

is_false = data.y[edge_index[0]] != data.y[edge_index[1]]
print(
    f'False edges among the 100 most suspicious: {is_false[:100].float().mean():.0%}; '
    f'among all: {is_false.float().mean():.0%}'
)

import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_geometric_g2g.learners.linear import _propagate_two_hops
from torch_geometric_g2g.ops.graph import Graph


@given(st.integers(0, 10**6), st.integers(0, 40), st.integers(1, 12))
def test_two_hops_on_the_receptive_field_match_dense(seed, edge_count, row_count):
    torch.manual_seed(seed)
    edge_index = torch.randint(12, (2, edge_count))
    adjacency = Graph(edge_index, torch.rand(edge_count), 12).adjacency
    loop_weight, h = torch.rand(12, 1), torch.randn(12, 3)
    index = torch.randperm(12)[:row_count]
    dense = adjacency.to_dense() + loop_weight[:, 0].diag()
    torch.testing.assert_close(
        _propagate_two_hops(index, adjacency, loop_weight, h),
        (dense @ dense @ h)[index],
    )

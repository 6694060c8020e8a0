import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradgradcheck
from torch.testing import assert_close

from torch_geometric_g2g.ops.graph import Graph


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), count=st.integers(0, 12))
def test_segments_gather_and_sum_as_torch_does(seed, count):
    torch.manual_seed(seed)
    edge_index = torch.stack([torch.randint(size, (count,)) for size in (4, 6)])
    graph = Graph(edge_index, torch.ones(count), (6, 4))
    rows = torch.randn(count, 2, 3, dtype=torch.double, requires_grad=True)
    ends = zip((graph.sources, graph.targets), edge_index, (4, 6), strict=True)
    for segments, index, size in ends:
        total = rows.new_zeros(size, 2, 3).index_add(0, index, rows)
        assert_close(segments.sum(rows), total)
        assert_close(segments.gather(total), total[index])
        assert count == 0 or gradgradcheck(
            lambda x, s=segments: s.gather(s.sum(x.square()).tanh()), rows
        )

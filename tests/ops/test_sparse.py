import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from torch_geometric_g2g.ops.approximate_search import search_approximate
from torch_geometric_g2g.ops.exact_search import search_exact
from torch_geometric_g2g.ops.graph import Graph
from torch_geometric_g2g.ops.groups import select_top_k_in_groups
from torch_geometric_g2g.ops.sampling import sample_neighborhood
from torch_geometric_g2g.ops.sparse import Pattern, SparseMatrix, dot_rows
from torch_geometric_g2g.weighting.fast.dropout import dropout
from torch_geometric_g2g.weighting.fast.lazy_tensor import (
    materialize,
    multiply_lazily,
    to_lazy_tensor,
)

seeds = st.integers(0, 10**6)


def random_pattern(rows, cols, size):
    """Unsorted within rows, with repeats and empty rows."""
    ends = (torch.randint(bound, (size,)) for bound in (rows, cols))
    return Pattern.sort(*ends, (rows, cols))[0]


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.double, requires_grad=True)


@given(seeds, st.integers(1, 6), st.integers(1, 6), st.integers(0, 12))
def test_products_match_dense_to_second_order(seed, rows, cols, size):
    torch.manual_seed(seed)
    pattern = random_pattern(rows, cols, size)
    value, left, right = leaf(size), leaf(rows, 3), leaf(cols, 3)
    matrix = SparseMatrix(pattern, value)
    torch.testing.assert_close(matrix @ right, matrix.to_dense() @ right)
    torch.testing.assert_close(
        pattern.dot(left, right), (left @ right.t())[pattern.row, pattern.col]
    )
    for check in (gradcheck, gradgradcheck) if size else ():
        assert check(lambda v, x: SparseMatrix(pattern, v) @ x, (value, right))
        assert check(pattern.dot, (left, right))


@given(seeds, st.integers(1, 6), st.integers(1, 12))
def test_dot_rows_matches_dense_to_second_order(seed, rows, size):
    torch.manual_seed(seed)
    left, right = leaf(rows, 3), leaf(4, 3)
    pairs = torch.stack([torch.randint(bound, (size,)) for bound in (rows, 4)])
    expected = (left @ right.t())[pairs[0], pairs[1]]
    torch.testing.assert_close(dot_rows(left, right, pairs), expected)
    torch.testing.assert_close(dot_rows(left.detach(), right.detach(), pairs), expected)
    for check in (gradcheck, gradgradcheck):
        assert check(lambda a, b: dot_rows(a, b, pairs), (left, right))


@pytest.mark.parametrize('size', [100, 10_000, 40_000])
@pytest.mark.parametrize('bound', [50, 2**33])
def test_pattern_sort_is_stable(size, bound):
    row = bound - 1 - torch.randint(50, (size,))
    pattern, order = Pattern.sort(row, torch.arange(size), (bound, size))
    expected = row.sort(stable=True)
    assert pattern.row.equal(expected.values) and order.equal(expected.indices)


@pytest.mark.parametrize(
    'use',
    [
        lambda x, a, w: F.linear(x, w.t(), w[0]),
        lambda x, a, w: (a(x) + 1.5 * x) @ w,
        lambda x, a, w: (w[0, :1] * a(a(x)) + x.tanh()) @ w,
        lambda x, a, w: torch.cat([x, a(x)], 0) @ w,
        lambda x, a, w: (x * w[:, 0] - x[:1]) @ w,
        lambda x, a, w: (y := a(x), y.mul_(2), y @ w)[-1],
    ],
)
def test_deferred_features_act_as_dense(use):
    x = torch.randn(7, 5, dtype=torch.double) * (torch.rand(7, 5) < 0.3)
    value, w = leaf(12), leaf(5, 2)
    matrix = SparseMatrix(random_pattern(7, 7, 12), value)
    lazy = use(
        to_lazy_tensor(SparseMatrix.from_tensor(x)),
        lambda h: multiply_lazily(matrix, h),
        w,
    )
    plain = use(x, lambda h: matrix.to_dense() @ h, w)
    results = [
        (
            out,
            torch.autograd.grad(out.square().sum(), (value, w), materialize_grads=True),
        )
        for out in (materialize(lazy), plain)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize('p', [0.1, 0.25, 0.5, 0.8])
@pytest.mark.parametrize('sparse', [False, True])
def test_dropout_has_the_distribution_of_torch(p, sparse):
    x = torch.ones(333, 301)
    out = materialize(
        dropout(to_lazy_tensor(SparseMatrix.from_tensor(x)) if sparse else x, p)
    )
    assert float((out == 0).float().mean()) == pytest.approx(p, abs=0.01)
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-3)


@given(seeds, st.sampled_from([5, 100, 1003]), st.integers(1, 4))
def test_exact_neighbors_match_brute_force(seed, size, k):
    torch.manual_seed(seed)
    z = F.normalize(torch.randn(size, 4, dtype=torch.double))
    expected = (z @ z.t()).fill_diagonal_(-2).topk(k).indices
    found = search_exact(z, torch.arange(size), torch.arange(size), k)
    assert found.sort().values.equal(expected.sort().values)


def test_approximate_neighbors_find_most():
    z, nodes = F.normalize(torch.randn(8000, 8)), torch.arange(8000)
    found, true = (
        search_approximate(z, nodes, nodes, 5),
        search_exact(z, nodes, nodes, 5),
    )
    assert (found != nodes[:, None]).all()
    assert (found[:, :, None] == true[:, None]).any(2).float().mean() > 0.9


@given(seeds, st.integers(0, 30), st.integers(1, 40))
def test_best_in_groups(seed, size, k):
    torch.manual_seed(seed)
    group, score = torch.randint(4, (size,)), torch.randn(size)
    beaten_by = ((group[:, None] == group) & (score[:, None] < score)).sum(1)
    assert (
        select_top_k_in_groups(group, score, k)
        .sort()
        .values.equal((beaten_by < k).nonzero()[:, 0])
    )


def test_neighborhood_takes_whole_hops_then_preferred_nodes():
    tree = Pattern(torch.arange(13).repeat_interleave(3), torch.arange(1, 40), (40, 40))
    ids = sample_neighborhood(
        [tree], torch.tensor([0]), 6, torch.arange(40) == 11
    ).tolist()
    assert len(ids) == 6 and {0, 1, 2, 3, 11} < set(ids) and max(ids) <= 12


@given(seeds)
def test_loops_and_normalisation_of_a_simple_graph_are_pygs(seed):
    torch.manual_seed(seed)
    dense = (torch.rand(7, 7) * (torch.rand(7, 7) < 0.3)).fill_diagonal_(0)
    graph = Graph.from_matrix(SparseMatrix.from_tensor(dense), is_simple=True)
    assert graph.with_unit_loops.adjacency.to_dense().equal(dense + torch.eye(7))
    for loop in (1, 2):
        expected = Graph(*gcn_norm(graph.edge_index, graph.weight, 7, loop == 2), 7)
        torch.testing.assert_close(
            graph.normalize_symmetric(loop).adjacency.to_dense(),
            expected.adjacency.to_dense(),
        )


@given(seeds)
def test_neighbors_by_wide_features_beside_their_projection(seed):
    torch.manual_seed(seed)
    x = F.normalize(torch.rand(50, 90) * (torch.rand(50, 90) < 0.1))
    z, ids = F.normalize(torch.randn(50, 8)), torch.arange(50)
    found = search_exact(z, ids, ids, 4, SparseMatrix.from_tensor(x))
    similarity = (0.9 * x @ x.t() + 0.1 * z @ z.t()).fill_diagonal_(-2)
    assert found.sort()[0].equal(similarity.topk(4).indices.sort()[0])

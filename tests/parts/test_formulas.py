"""Each part against its plain, dense formula."""

import pytest
import torch
import torch.nn.functional as F
from helpers import build_graph, replace_attributes
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.utils import to_dense_adj

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.data.from_pyg import normalize_edge_format
from torch_geometric_g2g.data.objective import Objective
from torch_geometric_g2g.ops.groups import build_quantile_table, look_up_quantiles
from torch_geometric_g2g.ops.neighbors import find_nearest_neighbors
from torch_geometric_g2g.ops.smoothing import Smoother
from torch_geometric_g2g.ops.sparse import compress_features
from torch_geometric_g2g.parts import FeatureSpace, pair_statistics

seeds = st.integers(0, 10**6)


def embed_nodes(data, **options):
    model = G2GTransform(**options).model
    return model, model.adapt(model.read(normalize_edge_format(data)), 0, 0)


def test_the_papers_scorer_is_equations_6_and_7(data):
    model, embeddings = embed_nodes(data, pair_features=False)
    scorer, candidates = model.scorer, model.build_candidates(embeddings, data)
    torch.nn.init.normal_(scorer.regressor.output.weight)
    x = data.x / (data.x.amax(0) - data.x.amin(0))
    alpha = scorer.encoder.output(scorer.encoder.input(x - x.mean(0)).relu())
    (i, j), observed = candidates.pairs.edge_index, candidates.pairs.observed
    inputs = torch.cat([observed[:, None], (alpha[i] - alpha[j]) ** 2], 1)
    gamma = scorer.regressor.output(scorer.regressor.hidden(inputs).relu())[:, 0]
    assert_close(model.compute_logits(candidates), gamma - 3 * (observed == 0))


@pytest.mark.parametrize('counts', [True, False])
def test_the_feature_space_is_scaling_and_principal_components(counts):
    x = (
        torch.poisson(torch.rand(40, 1) * torch.rand(1, 300) * 0.4)
        if counts
        else torch.randn(40, 300)
    )
    x, space = x[:, x.any(0)], FeatureSpace()
    space.fit(compress_features(x), 64)
    count = (x > 0).sum(0)
    scaled = (
        F.normalize(x * (1 + (40 / count).log()) * count / x.sum(0))
        if counts
        else x / (x.amax(0) - x.amin(0))
    )
    scaled = scaled - scaled.mean(0)
    expected = F.normalize(
        F.pad(scaled / scaled.square().sum(1).mean().sqrt(), (0, 1), value=0.5)
    )
    z = space(compress_features(x))
    assert_close(z @ z.t(), expected @ expected.t(), atol=1e-4, rtol=0)


@pytest.mark.parametrize('counts', [True, False])
@pytest.mark.parametrize('rows', [1, 10])
def test_rows_of_a_code_for_missing_values_leave_the_others_apart(counts, rows):
    x = torch.poisson(torch.full((400, 40), 0.1)) if counts else torch.randn(400, 8)
    spaces = FeatureSpace(), FeatureSpace()
    spaces[0].fit(compress_features(x), 64)
    spaces[1].fit(compress_features(x.index_fill(0, torch.arange(rows), 1e9)), 64)
    a, b = (z @ z.t() for z in (space(x) for space in spaces))
    assert torch.stack([a, b]).flatten(1).corrcoef()[0, 1] > 0.95


def test_smoothing_is_personalised_pagerank(data):
    embeddings = embed_nodes(data)[1]
    adjacency = to_dense_adj(data.edge_index, max_num_nodes=120)[0] + torch.eye(120)
    scale, h = adjacency.sum(1).rsqrt(), data.x
    for _ in range(3):
        h = 0.8 * (scale[:, None] * adjacency * scale) @ h + 0.2 * data.x
    matrix = embeddings.observed.to_symmetric_matrix(embeddings.relative_weight)
    assert_close(Smoother(matrix)(data.x, 3, 0.2), h)


def test_common_neighbors(data):
    embeddings, adjacency = embed_nodes(data)[1], to_dense_adj(data.edge_index)[0]
    assert_close(
        pair_statistics.count_common_neighbors(embeddings),
        (adjacency @ adjacency)[tuple(embeddings.observed.edge_index)],
    )


def test_an_edge_is_left_out_of_its_own_statistics():
    data = build_graph(600, noise=1, degree=3)
    data = replace_attributes(data, x=torch.randn_like(data.x))
    model, embeddings = embed_nodes(data)
    rows = model.build_candidates(embeddings, data).observed.columns['statistics']
    means = dict(zip(pair_statistics.NAMES, rows.mean(1).tolist(), strict=True))
    assert abs(means['left-out quantile']) < 0.07 > abs(means['structural quantile'])
    assert means['smoothed quantile'] > 0.3


@given(seeds)
def test_quantiles(seed):
    torch.manual_seed(seed)
    (cosine, null), group = torch.rand(2, 2000) * 2 - 1, torch.arange(2000) % 2
    null = null * (1 - group / 2)
    exact = [
        (null[group == g] < c).float().mean()
        for g, c in zip(group[:50], cosine, strict=False)
    ]
    assert_close(
        look_up_quantiles(build_quantile_table(group, null, 2), group, cosine)[:50],
        torch.stack(exact),
        atol=0.02,
        rtol=0,
    )


@given(seeds)
def test_the_selection_loss_is_the_cross_entropy_at_the_best_temperature(seed):
    torch.manual_seed(seed)
    y = torch.randint(3, (60,))
    out = 7 * (torch.randn(60, 3) + F.one_hot(y, 3))
    best = min(
        F.cross_entropy(out * t, y, label_smoothing=1 / 62)
        for t in torch.logspace(-3, 1, 400)
    )
    assert_close(
        Objective('classification', torch.arange(3)).compute_selection_loss(out, y),
        best,
        atol=5e-3,
        rtol=0,
    )


@pytest.mark.parametrize('max_exact', [0, 10**6])
def test_identical_rows_make_no_hub(max_exact):
    z, nodes = F.normalize(torch.randn(3000, 8)), torch.arange(3000)
    z[300:] = z[0]
    edges = find_nearest_neighbors(
        z, nodes, nodes, 0 * nodes, 1, 10, max_exact, 0 * nodes
    )
    degree = edges.flatten().bincount()
    assert degree.min() >= 10 and degree.max() < 60

"""The default output is sparse, and useful without its weights."""

import pytest
import torch
from helpers import build_graph, fit_quick_trainer, replace_attributes
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.data.from_pyg import normalize_edge_format
from torch_geometric_g2g.parts import AllPairs
from torch_geometric_g2g.parts.retention import retain_sparse


def compute_homophily(data):
    return float((data.y[data.edge_index].diff(dim=0) == 0).float().mean())


@settings(max_examples=6)
@given(st.sampled_from([0, 1, 4, 12]), st.booleans(), st.booleans())
def test_the_output_stays_within_the_edge_budget(degree, is_one_way, is_fitted):
    data = build_graph(200, degree=degree)
    if is_one_way:
        data = data.edge_subgraph(data.edge_index[0] < data.edge_index[1])
    g2g = fit_quick_trainer(data).transform if is_fitted else G2GTransform.pretrained()
    assert 0 < g2g(data).num_edges <= max(2 * data.num_edges, 8 * 200)


@pytest.mark.parametrize('is_fitted', [False, True])
def test_the_edge_set_gains_homophily(is_fitted):
    data = build_graph(400, noise=0.5, degree=14)
    g2g = fit_quick_trainer(data).transform if is_fitted else G2GTransform.pretrained()
    assert compute_homophily(g2g(data)) > compute_homophily(data) + 0.05


def test_the_pretrained_transform_keeps_a_clean_graph_clean():
    data = build_graph(400, noise=0, degree=6)
    pairs = G2GTransform.pretrained().scored_pairs(data)
    assert pairs.kept[pairs.observed].float().mean() > 0.95
    assert compute_homophily(G2GTransform.pretrained()(data)) > 0.95


def test_thresholds_are_relative_and_no_node_becomes_a_hub():
    ring = torch.stack([torch.arange(60), torch.arange(60).roll(1)])
    model = G2GTransform.pretrained(candidates=AllPairs()).model
    data = normalize_edge_format(Data(torch.randn(60, 3), ring))
    candidates = model.build_candidates(model.embed_nodes(model.read(data)), data)
    (i, j), is_given = candidates.pairs.edge_index, candidates.pairs.observed > 0
    # Every node prefers node 0, and the given edge (5, 6) is far lighter than others.
    weight = torch.where(is_given, 0.1, (0.09 - 1e-4 * j) * (i == 0) + 1e-4)
    weight[(i == 5) & (j == 6)] = 0.02
    keep = retain_sparse(candidates, weight.logit(), 0.3, 0.5)
    assert (is_given & ~keep).sum() == 1 and not keep[(i == 5) & (j == 6)]
    assert j[keep & ~is_given].tolist() == [2, 3, 4, 5, 6]


def test_an_explicit_top_k_keeps_its_meaning(data):
    table = replace_attributes(data, edge_index=None)
    assert G2GTransform(retain='node').top_k == 10
    assert G2GTransform.pretrained(top_k=10)(table).num_edges > 8 * data.num_nodes

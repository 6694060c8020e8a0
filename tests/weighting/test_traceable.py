import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as gnn

from torch_geometric_g2g import EdgeWeighted
from torch_geometric_g2g.weighting.traceable import run_traceable

STOCK = [gnn.GCN, gnn.GAT, gnn.GraphSAGE, gnn.GIN]


def build_inputs(node_count, edge_count):
    """With self-loops, and weights of 0 and 1."""
    edge_index = torch.randint(node_count, (2, edge_count)).unique(dim=1)
    edge_index[:, 0] = 3
    weight = (1.4 * torch.rand(edge_index.size(1)) - 0.2).clamp(0, 1)
    return torch.randn(node_count, 8), edge_index, weight


@pytest.mark.parametrize(
    ('kind', 'options'),
    [
        *((kind, dict(jk='cat', norm='batch_norm', act_first=True)) for kind in STOCK),
        (gnn.GCN, dict(add_self_loops=False, act=None)),
        (gnn.GCN, dict(normalize=False, bias=False)),
        (gnn.GAT, dict(heads=4, residual=True)),
        (gnn.GAT, dict(heads=2, v2=True, add_self_loops=False)),
        (gnn.GraphSAGE, dict(aggr='sum', project=True, normalize=True)),
        (gnn.GraphSAGE, dict(root_weight=False)),
    ],
)
def test_the_traceable_path_matches_the_eager_one(kind, options):
    model, inputs = kind(8, 16, 2, 3, **options).eval(), build_inputs(40, 90)
    assert_close(
        run_traceable(model, *inputs),
        EdgeWeighted(model)(*inputs),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize('kind', STOCK)
def test_fullgraph_compilation_has_dynamic_shapes(kind):
    torch.compiler.reset()  # Earlier tests count towards the recompile limit.
    model = EdgeWeighted(kind(8, 16, 2, 3)).eval()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend='aot_eager')
    for inputs in (build_inputs(40, 90), build_inputs(25, 200)):
        assert_close(compiled(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def test_exported_programs_run_without_this_package(tmp_path):
    nodes, edges = torch.export.Dim('nodes'), torch.export.Dim('edges')
    for index, kind in enumerate(STOCK):
        model, inputs = EdgeWeighted(kind(8, 16, 2, 3)).eval(), build_inputs(25, 200)
        shapes = ({0: nodes}, {1: edges}, {0: edges})
        program = torch.export.export(
            model, build_inputs(40, 90), dynamic_shapes=shapes
        )
        torch.export.save(program, tmp_path / f'{index}.pt2')
        torch.save((inputs, model(*inputs)), tmp_path / f'{index}.pt')
    script = """
import sys, torch
for index in range(4):
    inputs, expected = torch.load(f'{index}.pt')
    actual = torch.export.load(f'{index}.pt2').module()(*inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
assert not any(name.startswith('torch_geometric') for name in sys.modules)
"""
    subprocess.run([sys.executable, '-c', script], check=True, cwd=tmp_path)


def test_the_wrapper_offers_the_attributes_of_its_model():
    model = EdgeWeighted(gnn.GCN(8, 16, 2, 3))
    before = model.convs[0].lin.weight.clone()
    model.reset_parameters()
    assert model.out_channels == 3 and not model.convs[0].lin.weight.equal(before)
    assert not hasattr(model, 'missing')

"""Imports point one way, and the internals that we depend on are as we expect."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

import torch_geometric_g2g
from torch_geometric_g2g.data.edge_attributes import is_collated
from torch_geometric_g2g.ops.sparse import SparseMatrix
from torch_geometric_g2g.weighting.activation_checkpointing import (
    disable_reentrant_checkpoints,
    is_checkpointed,
)
from torch_geometric_g2g.weighting.fast.lazy_tensor import to_lazy_tensor
from torch_geometric_g2g.weighting.weighted_utils import get_weighted_methods

ROOT = Path(torch_geometric_g2g.__file__).parent
ORDER = [
    *('ops', 'utils', 'data', 'weighting', 'parts', 'learners', 'tasks', 'datasets'),
    *(
        'bilevel',
        'serialization',
        'serving',
        'pretraining',
        'output_cache',
        'differentiable_edges',
        'transform',
        'fit',
    ),
    *('trainer', 'paper', 'plot', '__init__'),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text('utf-8'))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.relative_to(ROOT).parts[: -node.level]
            for name in [node.module] if node.module else [a.name for a in node.names]:
                yield (*base, *name.split('.'))[0]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
            )


def test_imports_point_one_way():
    users = {'higher.optim': [], 'torch.distributed': []}
    for path in ROOT.rglob('*.py'):
        own = ORDER.index(path.relative_to(ROOT).parts[0].removesuffix('.py'))
        for name in imports(path):
            assert name not in ORDER[own + 1 :], f'{path.name} imports {name}'
            users.get(name, []).append(path.name)
    assert users == {
        'higher.optim': ['unroll.py'],
        'torch.distributed': ['distributed.py'],
    }


@pytest.mark.parametrize(
    ('layer', 'method'),
    [
        (gnn.GATConv, 'edge_update'),
        (gnn.TransformerConv, 'message'),
        (gnn.ClusterGCNConv, 'forward'),
        (gnn.EGConv, 'aggregate'),
        (gnn.PDNConv, 'forward'),
        (gnn.aggr.SoftmaxAggregation, 'forward'),
    ],
)
def test_pyg_calls_its_utilities_by_global_names(layer, method):
    assert method in get_weighted_methods(layer)


def test_a_batch_keeps_its_slices_where_we_update_them():
    batch = Batch.from_data_list([Data(torch.ones(2, 1), torch.tensor([[0], [1]]))] * 2)
    assert is_collated(batch) and not is_collated(batch[0])
    assert batch._slice_dict['edge_index'].tolist() == [0, 1, 2]
    assert batch._inc_dict['edge_index'].tolist() == [0, 2]


@pytest.mark.parametrize(
    'read',
    [
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: x.data,
        lambda x: x.T.T,
        F.relu,
        lambda x: torch.stack([x])[0],
    ],
)
def test_no_read_gets_past_deferred_features(read):
    x = torch.eye(3)
    assert torch.as_tensor(read(to_lazy_tensor(SparseMatrix.from_tensor(x)))).equal(x)


@pytest.mark.parametrize('reentrant', [True, False])
def test_checkpoints_can_be_noticed_and_redirected(reentrant):
    seen, before = [], checkpoint.CheckpointFunction
    with disable_reentrant_checkpoints():
        x = torch.ones(1, requires_grad=True)
        out = checkpoint.checkpoint(
            lambda x: (seen.append(is_checkpointed()), x.exp())[1],
            x,
            use_reentrant=reentrant,
        )
    torch.autograd.grad(out, x)
    assert seen == [True, True] and not is_checkpointed()
    assert checkpoint.CheckpointFunction is before

from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import build_graph
from models import IN, MODELS, OUT, add_required_attributes
from torch.optim import SGD, Adam
from torch.testing import assert_close
from torch_geometric.nn import GCN

from torch_geometric_g2g import G2GTransform, LaplacianRegInner, fast_paths
from torch_geometric_g2g.learners.base import Schedule
from torch_geometric_g2g.learners.laplacian_learner import LaplacianLearner
from torch_geometric_g2g.learners.linear import LinearLearner
from torch_geometric_g2g.learners.model import ModelLearner
from torch_geometric_g2g.ops.graph import Graph
from torch_geometric_g2g.tasks.context import Context
from torch_geometric_g2g.tasks.factory import build_task
from torch_geometric_g2g.weighting.replica import clone_model

MASKS = dict(
    zip(
        ('inner_mask', 'outer_mask', 'val_mask'), torch.arange(15).split(5), strict=True
    )
)
# A larger epsilon keeps Adam smooth where a gradient is rounding noise.
ADAM = partial(Adam, lr=0.05, weight_decay=0.01, eps=1e-3)


class Case:
    """The outer loss as a function of the weights of the observed edges."""

    def __init__(self, name=None, learner=None, optimizer=ADAM, steps=3, sparse=True):
        data = build_graph(40, degree=3)
        data.x = data.x.double() * (data.x.abs() > (1.6 if sparse else 0))
        model, g2g = name and MODELS[name]().double(), G2GTransform().double().model
        context = Context(model, None, torch.device('cpu'), 0, reshuffle=False)
        data = add_required_attributes(name, data) if name else data
        if name in CROPPED:
            del data.edge_attr
        self.task = build_task(context, g2g, None, data, None, MASKS, None)
        self.learner = learner or ModelLearner(
            clone_model(model),
            context.forward,
            context.sample,
            self.task.readout,
            Schedule(optimizer, steps, 3),
            torch.device('cpu'),
        )
        self.instance = self.task.given
        if isinstance(learner, LinearLearner):
            self.task.start(g2g)
            self.instance = replace(self.instance, candidates=self.task.candidates)
        self.weight = torch.linspace(0.2, 0.8, data.num_edges, dtype=torch.double)

    def loss(self, weight):
        torch.manual_seed(0)
        task, given = self.task, self.task.graph.edges
        parts = zip(
            given, weight.split([len(edges.weight) for edges in given]), strict=True
        )
        instance = self.instance.replace_edges(
            [Graph(e.edge_index, w, 40) for e, w in parts]
        )
        inner, outer = (
            task._build_query(instance, ids) for ids in (task.inner, task.outer)
        )
        predict, _ = self.learner.solve(task.objective, inner, None)
        return task.objective.compute_outer_loss(predict(outer), outer.y)

    def hypergradient(self):
        weight = self.weight.clone().requires_grad_()
        loss = self.loss(weight)
        return loss, torch.autograd.grad(loss, weight)[0]

    def check(self):
        _, gradient = self.hypergradient()
        assert gradient.abs().max() > 1e-5
        for direction in (gradient.sign(), torch.randn_like(gradient)):
            up, down = (self.loss(self.weight + h * direction) for h in (1e-7, -1e-7))
            assert_close(gradient @ direction, (up - down) / 2e-7, rtol=1e-5, atol=1e-6)


ONE_HOP = (
    'GCN',
    'GAT',
    'GIN',
    'GraphSAGE',
    'GraphConv',
    'TransformerConv',
    'Sequential',
)
MIXING = ('Norm', 'jumping', 'edge', 'checkpoint', 'undirected')
CROPPED = [
    *(
        n
        for n in MODELS
        if n.split(':')[0] in ONE_HOP and not any(word in n for word in MIXING)
    ),
    *(f'Your own module: {n}' for n in ('takes a Data', 'a plain list of layers')),
]


@pytest.mark.parametrize('name', MODELS)
def test_models_match_finite_differences(name):
    case = Case(name)
    case.check()
    assert bool(case.learner.stack) == (name in CROPPED)


@pytest.mark.parametrize('name', ['GCN', 'GAT', 'GIN'])
def test_dense_features_and_sgd_match_finite_differences(name):
    Case(name, optimizer=partial(SGD, lr=0.1, momentum=0.5), sparse=False).check()


@pytest.mark.parametrize('normalize', [True, False])
@pytest.mark.parametrize(
    ('loss', 'unrolled'), [('squared', 0), ('squared', 8), ('cross_entropy', 8)]
)
def test_laplacian_matches_finite_differences(normalize, loss, unrolled):
    laplacian = LaplacianRegInner(normalize=normalize, loss=loss, tolerance=1e-26)
    schedule = Schedule(partial(Adam, lr=0.1), unrolled, unrolled) if unrolled else None
    Case(learner=LaplacianLearner(laplacian, schedule)).check()


@pytest.mark.parametrize('bias', [True, False])
def test_a_widening_gcn_layer_matches_the_plain_path(bias, monkeypatch):
    model = GCN(IN, 2 * IN, 2, OUT, act='tanh', bias=bias)
    monkeypatch.setitem(MODELS, 'GCN', lambda: model)
    case = Case('GCN', sparse=False)
    assert case.learner.stack
    with fast_paths(False):
        expected = Case('GCN', sparse=False).hypergradient()
    assert_close(case.hypergradient(), expected)


def test_the_linear_surrogate_matches_finite_differences():
    Case(learner=LinearLearner()).check()


# The draws of dropout depend on the path.
@pytest.mark.parametrize(
    'name',
    [
        n
        for n in [*CROPPED, 'APPNP', 'RGCNConv', 'ChebConv']
        if 'dropout' not in n and 'Data' not in n
    ],
)
def test_fast_paths_match_the_plain_one(name, monkeypatch):
    torch.manual_seed(0)
    fast = Case(name, steps=5).hypergradient()
    monkeypatch.setattr('torch_geometric_g2g.ops.sparse._spmm', pytest.fail)
    torch.manual_seed(0)
    with fast_paths(False):
        assert_close(fast, Case(name, steps=5).hypergradient(), rtol=1e-7, atol=1e-10)


def test_a_cold_restart_redraws_all_but_frozen_parameters():
    learner = Case('GCN').learner
    first, second = (conv.lin.weight for conv in learner.model.convs)
    before = first.requires_grad_(False).clone(), second.clone()
    learner._reset()
    assert first.equal(before[0]) and not second.equal(before[1])

"""The gradient for the scorer's parameters, through a whole outer step of each task."""

from functools import partial

import pytest
import torch
from helpers import build_graph
from task_models import Forecaster, Pooled, build_hetero_sage, split_links
from torch.testing import assert_close
from torch_geometric.nn import GCN

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner
from torch_geometric_g2g.bilevel.outer_loop import compute_outer_loss
from torch_geometric_g2g.bilevel.progress import Progress
from torch_geometric_g2g.bilevel.stages import Stage
from torch_geometric_g2g.datasets import (
    hidden_graph_series,
    noisy_groups,
    noisy_relations,
)
from torch_geometric_g2g.tasks.base import StepPosition

CASES = {
    'laplacian': lambda: (build_graph(60), LaplacianRegInner(tolerance=1e-26), {}),
    'nodes': lambda: (build_graph(60), GCN(6, 8, 2, 3, act='tanh'), {}),
    'directed': lambda: (
        build_graph(60),
        GCN(6, 8, 2, 3, act='tanh'),
        dict(directed=True),
    ),
    'relations': lambda: (data := noisy_relations(48), build_hetero_sage(data), {}),
    'links': lambda: (split_links(build_graph(60))[0], GCN(6, 8, 2, 4, act='tanh'), {}),
    'graphs': lambda: (noisy_groups(12), Pooled(), {}),
    'shared': lambda: (
        hidden_graph_series(24, num_nodes=14)[0],
        Forecaster(),
        dict(shared=True),
    ),
}


@pytest.mark.parametrize('name', CASES)
def test_the_hypergradient_matches_finite_differences(name):
    data, inner, options = CASES[name]()
    trainer = BilevelTrainer(
        G2GTransform(top_k=None, **options).double(),
        inner.double(),
        warm_start=False,
        inner_steps=3,
        unroll_steps=3,
        inner_optimizer=partial(torch.optim.Adam, lr=0.05, eps=1e-3),
        seed=0,
        device='cpu',
    )
    masks = dict.fromkeys(('inner_mask', 'outer_mask', 'val_mask'))
    with trainer._prepare_fit(None, data, None, masks, None) as fit:
        model, stage = fit.model, fit.stages[-1]
        fit.task.start(model)
        fit.task.prepare(model, StepPosition(0, 0, 0))
        split = fit.task.split(model, StepPosition(0, 0, 0))
    params = [p for p in model.parameters() if p.requires_grad]
    start = [p.detach() + 0.1 * torch.randn_like(p) for p in params]
    direction = [torch.randn_like(p) for p in params]

    def loss(step):
        for p, value, along in zip(params, start, direction, strict=True):
            p.data = value + step * along
        torch.manual_seed(0)
        return compute_outer_loss(model, stage, split, None)[0]

    gradients = torch.autograd.grad(loss(0), params, materialize_grads=True)
    slope = sum(
        (g * along).sum() for g, along in zip(gradients, direction, strict=True)
    )
    assert slope.abs() > 1e-5
    assert_close(slope, (loss(1e-7) - loss(-1e-7)) / 2e-7, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ('improving_steps', 'expected'), [(0, 8), (8, 16), (4, 12), (99, 20)]
)
def test_a_stage_is_extended_while_the_validation_loss_falls(improving_steps, expected):
    stage, progress = Stage([], 8, extra_steps=12), Progress()
    while not stage.is_over(progress):
        loss = 0.9 ** min(progress.step, improving_steps)
        progress = Progress((*progress.history, (progress.step, '', loss, loss)))
    assert progress.step == expected

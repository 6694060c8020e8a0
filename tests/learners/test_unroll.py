from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

from torch_geometric_g2g.learners.unroll import (
    run_optimizer_steps,
    take_optimizer_step,
    unroll,
)

OPTIMIZERS = [
    partial(Adam, lr=0.1),
    partial(Adam, lr=0.1, weight_decay=0.1, fused=True),
    partial(Adam, lr=0.1, eps=0.01, amsgrad=True, betas=(0.5, 0.6)),
    partial(Adam, lr=0.01, maximize=True),
    partial(AdamW, lr=0.1, weight_decay=0.3),
    partial(SGD, lr=0.1),
    partial(SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    partial(SGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True),
    lambda params: Adam([{'params': params[1:]}, {'params': params[:1], 'lr': 0.3}]),
]


def start():
    torch.manual_seed(0)
    return [torch.randn(4, dtype=torch.double, requires_grad=True) for _ in range(3)]


def loss(params, scale=1.0):
    """The last parameter is unused, and one entry has no gradient."""
    return (scale * params[0] * params[1].tanh() - 1)[1:].square().sum()


@pytest.mark.parametrize('make', OPTIMIZERS)
@pytest.mark.parametrize('warm_steps', [0, 3])
def test_matches_torch_step_for_step(make, warm_steps):
    expected, params = start(), start()
    reference, optimizer = make(expected), make(params)
    run_optimizer_steps(reference, lambda: loss(expected), warm_steps)
    run_optimizer_steps(optimizer, lambda: loss(params), warm_steps)
    for steps in range(1, 5):
        run_optimizer_steps(reference, lambda: loss(expected), 1)
        unrolled, state = unroll(optimizer, params, loss, steps)
        torch.testing.assert_close(unrolled, expected, rtol=0, atol=1e-12)

    # Ordinary steps go on from the unrolled ones.
    resumed = [p.detach().clone().requires_grad_() for p in unrolled]
    optimizer = make(resumed)
    optimizer.load_state_dict(state)
    run_optimizer_steps(optimizer, lambda: loss(resumed), 2)
    run_optimizer_steps(reference, lambda: loss(expected), 2)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize('make', OPTIMIZERS)
def test_is_differentiable_where_a_gradient_is_zero(make):
    def outcome(scale):
        params = start()
        return unroll(make(params), params, partial(loss, scale=scale), 3)[0][0]

    with torch.autograd.set_detect_anomaly(True):
        scale = torch.tensor(0.7, dtype=torch.double, requires_grad=True)
        assert torch.autograd.gradcheck(outcome, (scale,))


def test_a_step_gives_each_parameter_a_gradient_of_its_own_layout():
    a, b, unused = (torch.ones(2, 3, requires_grad=True) for _ in range(3))
    transposed = torch.ones(3, 2).t().requires_grad_()
    optimizer = torch.optim.SGD([a, b, transposed, unused], lr=1)
    take_optimizer_step(optimizer, ((a + b + transposed) ** 2).sum())
    assert a.grad.data_ptr() != b.grad.data_ptr() and unused.grad is None
    assert transposed.grad.stride() == transposed.stride()
    assert all((p == -5).all() for p in (a, b, transposed))


@pytest.mark.parametrize('make', OPTIMIZERS)
def test_transposed_storage_does_not_change_the_update(make):
    values, results = torch.randn(2, 200, 200, dtype=torch.double), []
    for layout in (values, values.mT.contiguous().mT):
        params = [value.clone().requires_grad_() for value in layout]
        optimizer = make(params)
        for _ in range(3):
            take_optimizer_step(optimizer, (params[0] @ values[1]).tanh().mean())
        results.append((params, optimizer.state_dict()['state']))
    assert not params[0].is_contiguous()
    torch.testing.assert_close(*results)

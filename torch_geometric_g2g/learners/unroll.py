"""Inner updates that ``higher`` records, step for step as ``torch.optim``.

The optimisers that come with ``higher`` differ from torch's: Adam adds its
epsilon elsewhere, and there is no AdamW or ``maximize``.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import SGD, Adam, AdamW, Optimizer

with warnings.catch_warnings():
    warnings.simplefilter('ignore', SyntaxWarning)
    from higher.optim import DifferentiableOptimizer

OptimizerFactory = Callable[[Iterable[Tensor]], Optimizer]
Options = dict[str, Any]
State = dict[str, Any]

_MIN_TRANSPOSED_SIZE = 2**15


def _apply_sgd_update(p: Tensor, grad: Tensor, state: State, group: Options) -> Tensor:
    if group['weight_decay']:
        grad = grad.add(p, alpha=group['weight_decay'])
    if momentum := group['momentum']:
        old = state.get('momentum_buffer')
        new = state['momentum_buffer'] = (
            grad if old is None else momentum * old + (1 - group['dampening']) * grad
        )
        grad = grad.add(new, alpha=momentum) if group['nesterov'] else new
    return p.sub(grad, alpha=float(group['lr']))


def _apply_adam_update(p: Tensor, grad: Tensor, state: State, group: Options) -> Tensor:
    lr, (beta1, beta2) = float(group['lr']), group['betas']
    if group['weight_decay'] and group.get('decoupled_weight_decay'):
        p = p * (1 - lr * group['weight_decay'])
    elif group['weight_decay']:
        grad = grad.add(p, alpha=group['weight_decay'])
    if not state:
        zero = torch.zeros_like(p)
        state.update(step=0, exp_avg=zero, exp_avg_sq=zero)
    step = state['step'] = state['step'] + 1
    mean = state['exp_avg'] = state['exp_avg'].lerp(grad, 1 - beta1)
    square = state['exp_avg_sq'] = (beta2 * state['exp_avg_sq']).addcmul(
        grad, grad, value=1 - beta2
    )
    if group['amsgrad']:
        square = state['max_exp_avg_sq'] = square.maximum(
            state.get('max_exp_avg_sq', square)
        )
    # The root has no derivative at 0, where a parameter never had a gradient.
    root = (square + torch.finfo(p.dtype).tiny).sqrt()
    correction = (1 - beta2**step) ** 0.5
    return p.addcdiv(
        mean,
        root + group['eps'] * correction,
        value=-lr * correction / (1 - beta1**step),
    )


_UPDATES = {SGD: _apply_sgd_update, Adam: _apply_adam_update, AdamW: _apply_adam_update}


class Unrolled(DifferentiableOptimizer):
    """Continues from an optimiser's state, without changing it."""

    def __init__(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        check_unrollable(optimizer)
        super().__init__(optimizer, params)
        self.rule = _UPDATES[type(optimizer)]
        # Reading a fused optimiser's counts one by one would wait for the device.
        counted = [s for states in self.state for s in states.values() if 'step' in s]
        steps = torch.stack([s['step'] for s in counted]).tolist() if counted else []
        for state, step in zip(counted, steps, strict=True):
            state['step'] = step

    def _update(self, grouped_grads: list[list[Tensor | None]], **kwargs: Any) -> None:
        for group, states, grads in zip(
            self.param_groups, self.state, grouped_grads, strict=True
        ):
            for i, grad in enumerate(grads):
                if grad is not None:
                    group['params'][i] = self.rule(
                        group['params'][i],
                        -grad if group['maximize'] else grad,
                        states[i],
                        group,
                    )


def check_unrollable(optimizer: Optimizer) -> None:
    if type(optimizer) not in _UPDATES:
        raise ValueError(
            f"'inner_optimizer' makes a {type(optimizer).__name__}"
            ', which cannot be unrolled. Use Adam, AdamW or SGD'
        )


@contextmanager
def twice_differentiable(device: torch.device) -> Iterator[None]:
    """Fused attention and cuDNN's recurrent layers have no second derivative."""
    # `cudnn.flags` would also reset the precision settings.
    cudnn: Any = torch.backends.cudnn
    was_enabled = cudnn.enabled
    cudnn.enabled = was_enabled and device.type != 'cuda'
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        cudnn.enabled = was_enabled


def check_second_derivative(
    name: str, function: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]
) -> None:
    """Raises if ``function``, the trainer's argument ``name``, cannot be unrolled."""
    inputs = [value.detach().clone().requires_grad_() for value in inputs]
    with twice_differentiable(inputs[0].device):
        if not (out := function(inputs).square().sum()).requires_grad:
            return
        gradients = torch.autograd.grad(
            out, inputs, create_graph=True, materialize_grads=True
        )
        try:
            torch.stack(
                [gradient.square().sum() for gradient in gradients]
            ).sum().backward()
        except RuntimeError as error:
            raise ValueError(
                f"'{name}' has no second derivative, which unrolling requires "
                f"({error}). Pass hypergradient='direct'"
            ) from error


def run_optimizer_steps(
    optimizer: Optimizer, loss: Callable[[], Tensor], steps: int
) -> None:
    """Takes ordinary steps, which leave no record."""
    for _ in range(steps):
        take_optimizer_step(optimizer, loss())


def take_optimizer_step(optimizer: Optimizer, loss: Tensor) -> None:
    """Unlike ``backward``, copies no gradient that has its parameter's layout."""
    params = [p for group in optimizer.param_groups for p in group['params']]
    addresses = set()
    for p, grad in zip(
        params, torch.autograd.grad(loss, params, allow_unused=True), strict=True
    ):
        if grad is not None and not grad.is_sparse:
            address = grad.untyped_storage().data_ptr()
            if grad.stride() != p.stride() or address in addresses:
                grad = torch.empty_like(p).copy_(grad)
            addresses.add(address)
        p.grad = grad
    # On a CPU, a fused update copies each gradient that is not contiguous. These
    # updates are element-wise, so they can run on the transposes.
    transposed = [
        p
        for p in (params if type(optimizer) in _UPDATES else ())
        if p.numel() >= _MIN_TRANSPOSED_SIZE
        and not p.is_contiguous()
        and p.device.type == 'cpu'
        and p.dim() == 2
    ]
    _transpose_parameters(optimizer, transposed)
    optimizer.step()
    _transpose_parameters(optimizer, transposed)


def _transpose_parameters(optimizer: Optimizer, params: list[Tensor]) -> None:
    """Transposes each in place, with its gradient and its state."""
    for p in params:
        for value in (p, p.grad, *optimizer.state.get(p, {}).values()):
            if isinstance(value, Tensor):
                value.data = value.data.t()


def unroll(
    optimizer: Optimizer,
    params: list[Tensor],
    loss: Callable[[list[Tensor]], Tensor],
    steps: int,
) -> tuple[list[Tensor], State]:
    """Takes further steps. Returns the parameters, as a function of whatever
    ``loss`` depends on, and the ``state_dict`` that ``optimizer`` would have.
    """
    saved = optimizer.state_dict()
    if steps == 0:
        return [p.detach() for p in params], saved
    unrolled = Unrolled(optimizer, params)
    params = [p.detach().requires_grad_() for p in params]
    for _ in range(steps):
        params = unrolled.step(loss(params), params)

    saved['state'] = {
        numbered['params'][i]: {
            key: torch.tensor(float(value), device='cpu')
            if key == 'step'
            else value.detach()
            for key, value in state.items()
        }
        for numbered, states in zip(saved['param_groups'], unrolled.state, strict=True)
        for i, state in states.items()
    }
    return params, saved


def load_optimizer_state(optimizer: Optimizer, saved: State) -> None:
    """Fused kernels assume that a state is laid out like its parameter."""
    optimizer.load_state_dict(saved)
    for p, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = torch.empty_like(value if key == 'step' else p).copy_(
                    value
                )

"""Dropout with a cheaper draw."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..replica import ModuleReplicas, bind_weakly
from .switch import is_fast


def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Has the distribution of ``F.dropout``."""
    if not training or p == 0:
        return input
    if inplace or not 0 < p < 0.99 or type(input) is not Tensor:
        return F.dropout(input, p, training, inplace)
    # Drawing is the slow part, so one 64-bit draw serves four or eight entries.
    dtype = torch.int8 if (p * 2**8).is_integer() else torch.int16
    size, levels = input.numel(), 2 ** (8 * dtype.itemsize)
    dropped = round(p * levels)
    draws = input.new_empty(size * dtype.itemsize // 8 + 1, dtype=torch.long)
    draws = draws.random_(-(2**63), None).view(dtype)[:size].view(input.shape)
    keep = draws.ge_(dropped - levels // 2)
    return input * keep.to(input.dtype).mul_(1 / (1 - dropped / levels))


def _run_dropout_module(module: nn.Dropout, input: Tensor) -> Tensor:
    function = dropout if is_fast() else F.dropout
    return function(input, module.p, module.training, module.inplace)


def replace_dropout_modules(replicas: ModuleReplicas) -> None:
    """Makes each ``nn.Dropout`` call :func:`dropout`. Unlike :class:`FastDropout`,
    this adds no overhead to the other operations.
    """
    for module in replicas.values():
        if type(module) is nn.Dropout and module.p:
            vars(module).setdefault('forward', bind_weakly(_run_dropout_module, module))


class FastDropout(TorchFunctionMode):
    """Inside, ``F.dropout`` is :func:`dropout`. ``used`` records whether it ran."""

    used = False

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs.get('p') and is_fast():
            func, self.used = dropout, True
        return func(*args, **kwargs)

"""Keeps the best state of a training, and decides when to stop it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..utils.module_state import clone_state

_MAX_PENDING_VALUES = 2**24


class EarlyStopping:
    """Reading a score waits for the device. So scores and states are collected, and
    read together only when they could end the training, or use too much memory.
    """

    def __init__(self, initial: dict[str, Any]) -> None:
        self.state, self.epoch, self.lowest = initial, 0, math.inf
        #: The validation loss by epoch.
        self.curve: dict[int, float] = {}
        self._size = sum(
            v.numel()
            for v in initial.values()
            if isinstance(v, Tensor) and not is_lazy(v)
        )
        self._pending: list[tuple[int, Tensor, Tensor, dict[str, Any]]] = []

    def add(
        self, epoch: int, loss: Tensor, criterion: Tensor, model: nn.Module
    ) -> None:
        self._pending.append((epoch, loss, criterion, clone_state(model)))
        if len(self._pending) * self._size > _MAX_PENDING_VALUES:
            self.update()

    def update(self) -> None:
        if not self._pending:
            return
        epochs, losses, criteria, states = zip(*self._pending, strict=True)
        values = torch.stack(losses).tolist()
        self.curve.update(zip(epochs, values, strict=True))
        if criteria[0] is not losses[0]:
            values = torch.stack(criteria).tolist()
        for epoch, criterion, state in zip(epochs, values, states, strict=True):
            if criterion < self.lowest:
                self.state, self.epoch, self.lowest = state, epoch, criterion
        self._pending = []

    def should_stop(self, epoch: int, patience: float) -> bool:
        if epoch - self.epoch >= patience:
            self.update()
        return epoch - self.epoch >= patience

"""Activation checkpointing, which runs layers again in the backward pass."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing

_Reentrant = checkpointing.CheckpointFunction
_lock = threading.Lock()
_threads: list[int] = []  # Those inside `without_reentry`.


def is_checkpointed() -> bool:
    """Whether a checkpoint records this code, or is repeating it."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(''):
            return False
    except RuntimeError:
        return True


class _Redirected(_Reentrant):
    @classmethod
    def apply(cls, function: Callable, preserve: bool, *args: Any) -> Any:
        if threading.get_ident() not in _threads:
            return _Reentrant.apply(function, preserve, *args)
        return checkpointing.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve
        )


@contextmanager
def disable_reentrant_checkpoints() -> Iterator[None]:
    """Makes this thread's checkpoints non-reentrant. The reentrant kind has no
    second derivative, and does not see the weights as an input.
    """
    with _lock:
        _threads.append(threading.get_ident())
        vars(checkpointing)['CheckpointFunction'] = _Redirected
    try:
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                vars(checkpointing)['CheckpointFunction'] = _Reentrant

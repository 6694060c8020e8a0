"""Random numbers that follow a seed, and leave the user's generators alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .digest import compute_digest


@contextmanager
def fork_rng(device: torch.device, *key: Any) -> Iterator[None]:
    """Inside, the global generators depend on ``key`` alone. Dropout and
    ``reset_parameters`` take no others.
    """
    seed, state = compute_digest(key), random.getstate()
    on_gpu = device.type == 'cuda'
    with torch.random.fork_rng([device] if on_gpu else [], device_type='cuda'):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


def resolve_seed(seed: int | None) -> int:
    """Without a seed, follows ``torch.manual_seed`` but draws nothing."""
    return compute_digest(torch.get_rng_state()) % 2**31 if seed is None else int(seed)

"""The only module that uses ``torch.distributed``."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

T = TypeVar('T')
_TIMEOUT = timedelta(days=7)  # A rank may wait for another's final training.


def is_rank_zero() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def resolve_device(requested: torch.device | str | None) -> torch.device:
    """Processes on one machine take its GPUs in turn."""
    default = 'cuda' if torch.cuda.is_available() else 'cpu'
    device = torch.device(default if requested is None else requested)
    if device.type != 'cuda' or device.index is not None:
        return device
    if 'LOCAL_RANK' not in os.environ:
        return torch.device('cuda', torch.cuda.current_device())
    return torch.device(
        'cuda', int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()
    )


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank in its process group. By default it works
    alone, and every operation does nothing.

    All that they exchange is small or rare, and goes through the host. So
    processes may share a GPU, and no GPU's tensors reach another process.
    """

    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def join(cls, device: torch.device) -> 'ProcessGroup':
        """Starts the process group under ``torchrun``, unless the user has."""
        if int(os.environ.get('WORLD_SIZE', 1)) > 1 and not dist.is_initialized():
            dist.init_process_group('gloo')
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        if device.type == 'cuda':
            torch.cuda.set_device(device)
        group = dist.new_group(backend='gloo', timeout=_TIMEOUT)
        return cls(dist.get_rank(), dist.get_world_size(), group)

    def get_local_indices(self, count: int) -> range:
        """This rank's part of ``range(count)``."""
        return range(self.rank, count, self.size)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""
        for tensor in tensors if self.size > 1 else ():
            on_host = tensor.cpu()
            dist.all_reduce(on_host, group=self.group)
            tensor.copy_(on_host)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's ``value``, with any tensors on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            on_host = tree_map_only(Tensor, lambda tensor: tensor.cpu(), value)
            dist.all_gather_object(values, on_host, self.group)
        return values

    def broadcast(self, value: T) -> T:
        return self.gather(value)[0]

    def run_jobs(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Distributes the jobs, and gives every rank all results."""
        local_results = {
            number: jobs[number]() for number in self.get_local_indices(len(jobs))
        }
        done = {
            number: value
            for part in self.gather(local_results)
            for number, value in part.items()
        }
        return [done[number] for number in range(len(jobs))]

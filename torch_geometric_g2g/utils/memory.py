"""How much memory a computation may take."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

# Linux shows a container's limit in one of these, and psutil reads neither.
_LIMITS = ('/sys/fs/cgroup/memory.max', '/sys/fs/cgroup/memory/memory.limit_in_bytes')


def get_total_memory(device: torch.device) -> int:
    if device.type == 'cuda':
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total

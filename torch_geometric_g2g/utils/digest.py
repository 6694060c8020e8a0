"""Hashes by content."""

from typing import Any

import torch
import xxhash
from torch import Tensor

from ..ops.hashing import hash_integers
from ..ops.sparse import SparseMatrix


def compute_digest(*items: Any) -> int:
    """A 63-bit hash of tensors, plain values, and containers of them."""
    hasher = xxhash.xxh3_64()

    def update_hash(item: Any) -> None:
        if isinstance(item, SparseMatrix):
            update_hash([item.shape, item.pattern.row, item.pattern.col, item.value])
        elif isinstance(item, Tensor) and item.layout != torch.strided:
            update_hash(SparseMatrix.from_tensor(item))
        elif isinstance(item, Tensor):
            update_hash(f'{item.dtype}{list(item.shape)}')
            flat = item.detach().cpu().contiguous().view(-1)
            if len(flat):
                hasher.update(
                    flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
                )
        elif isinstance(item, (dict, list, tuple)):
            for part in item.items() if isinstance(item, dict) else item:
                update_hash(part)
        else:
            hasher.update(repr(item).encode())

    update_hash(items)
    return hasher.intdigest() >> 1


def summarize_tensor(item: Any) -> Any:
    """Replaces large tensors on a GPU by sums that depend on all their bits, so
    that hashing them copies almost nothing to the host.
    """
    if isinstance(item, (list, tuple)):
        return [summarize_tensor(part) for part in item]
    if (
        not isinstance(item, Tensor)
        or item.device.type == 'cpu'
        or item.layout != torch.strided
    ):
        return item
    if item.numel() < 2**12 or item.element_size() < 4:
        return item
    words = item.detach().contiguous().view(-1).view(torch.int32)
    sums = [
        hash_integers(part + (torch.arange(len(part), device=item.device) << 32)).sum()
        for part in words.split(2**24)
    ]
    return [str(item.dtype), list(item.shape), torch.stack(sums)]

"""A sparse form of dense features that a model gets again and again."""

from typing import Any

import torch
from torch import Tensor

from ...ops.sparse import SparseMatrix, compress_features
from ...utils.cache import SizeLimitedCache
from ...utils.digest import compute_digest
from .switch import is_fast

_MIN_WIDTH = 256  # Below this, a dense product costs no more than the hash.


def get_cached_sparse_features(
    data: Any, result_cache: SizeLimitedCache
) -> dict[int, SparseMatrix]:
    """By node store. Compressing costs more than one pass saves, so it waits until
    the same values come a second time.
    """
    found = {}
    for number, store in enumerate(data.node_stores):
        if not _is_worth_compressing(x := store.get('x')):
            continue
        key = compute_digest(x), torch.is_inference_mode_enabled()
        if (stored := result_cache.get(key)) is None:
            result_cache.put(key, 'once', 0)
        elif stored == 'once':
            features = compress_features(x)
            stored = features if isinstance(features, SparseMatrix) else 'dense'
            result_cache.put(
                key, stored, 0 if isinstance(features, Tensor) else len(features.value)
            )
        if isinstance(stored, SparseMatrix):
            found[number] = stored
    return found


def _is_worth_compressing(x: Any) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.layout == torch.strided
        and x.dtype in (torch.float32, torch.float64)
        and x.dim() == 2
        and x.size(1) >= _MIN_WIDTH
        and not (x.requires_grad or torch.is_autocast_enabled('cpu'))
        and is_fast()
    )

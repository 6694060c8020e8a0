"""Decides whether the fast paths apply."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..activation_checkpointing import is_checkpointed

_enabled = ContextVar('fast_paths', default=True)


@contextmanager
def fast_paths(enabled: bool) -> Iterator[None]:
    r"""Inside :obj:`with fast_paths(False):`, every layer runs PyG's own
    message passing on the whole graph, with dense features and torch's dropout.
    Results agree up to rounding and to the draws of dropout.
    """
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_fast() -> bool:
    # A recomputation must repeat the first pass operation for operation.
    return _enabled.get() and not is_checkpointed()

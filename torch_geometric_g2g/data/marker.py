"""Marks transformed ``Data``, so that the transform is idempotent."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .from_pyg import check_data

MARK = 'g2g_mark'  # The attribute that holds the fingerprint of the transform.
is_transform_disabled = ContextVar('suspended', default=False)


@contextmanager
def disable_transform() -> Iterator[None]:
    """Disables every ``G2GTransform``, so that a dataset returns raw graphs."""
    token = is_transform_disabled.set(True)
    try:
        yield
    finally:
        is_transform_disabled.reset(token)


def is_marked(data: Any, mark: int | None = None) -> bool:
    """By any transform, or else by the one with this fingerprint alone."""
    found = [store[MARK] for store in data.node_stores if MARK in store]
    for store in data.node_stores:
        if MARK in store and len(store[MARK]) != store.num_nodes:
            raise ValueError(
                f"'{MARK}' has {len(store[MARK])} entries for {store.num_nodes} nodes, "
                "so nodes changed after a G2GTransform produced 'data'. Add nodes to "
                'the raw graph, and transform that'
            )
    return bool(found) and (mark is None or all((m == mark).all() for m in found))


def check_untransformed(data: Any) -> None:
    check_data(data)
    if is_marked(data):
        raise ValueError(
            "'data' already holds a graph that a G2GTransform produced, and a "
            'graph is never learned twice. Use the raw data: pass the dataset '
            "itself to fit, or set 'dataset.transform = None'. After a "
            "'pre_transform', build the dataset with 'force_reload=True'"
        )

"""Finds the predictions for some examples in what a model returns."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..ops.sparse import dot_rows
from .inputs import Inputs

_VIEW_OPERATIONS = (
    'View',
    'Reshape',
    'Squeeze',
    'Unsqueeze',
    'Index',
    'Slice',
    'Select',
    'Clamp',
    'Clone',
    'ToCopy',
    'Unsafe',
)


def find_output_tensors(out: Any, path: tuple = ()) -> list[tuple[list[Any], Tensor]]:
    """The real tensors in an output, each with the keys that lead to it."""
    if isinstance(out, (dict, tuple, list)):
        items = out.items() if isinstance(out, dict) else enumerate(out)
        return [
            leaf
            for key, part in items
            for leaf in find_output_tensors(part, (*path, key))
        ]
    is_real = isinstance(out, Tensor) and out.is_floating_point() and out.dim() > 0
    return [(list(path), out)] if is_real else []


def are_probabilities(out: Tensor) -> bool:
    """Whether the last operation that changed the values is a sigmoid or softmax."""
    step: Any = out.grad_fn
    while step is not None and step.name().startswith(_VIEW_OPERATIONS):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(('Sigmoid', 'Softmax'))


@dataclass
class Readout:
    """``path`` leads to a tensor with a row for each node, graph or pair.

    For links, ``store`` numbers the labelled relation. If the model returns node
    embeddings, ``target_path`` leads to those of the pairs' second nodes.
    """

    level: str = 'node'
    path: list[Any] = field(default_factory=list)
    #: The labelled node type, or relation, by its index in the data.
    store: int = 0
    target_path: list[Any] | None = None
    #: The length of a row, where the output may have more dimensions for rows.
    width: int | None = None
    #: Whether the output is a vector.
    is_flat: bool = False
    #: The labelled node type or edge type.
    key: Any = None

    def add_label_index(self, inputs: Inputs, index: Tensor) -> Inputs:
        if self.level != 'link':
            return inputs
        data = copy.copy(inputs.data)
        store = data.edge_stores[0] if self.key is None else data[tuple(self.key)]
        store.edge_label_index = index
        return replace(inputs, data=data)

    def get_rows(self, out: Any, pairs: Tensor | None = None) -> Tensor:
        """All predictions, in the shape that the model gives them."""
        if self.target_path is None:
            return _get_by_path(out, self.path)
        assert pairs is not None
        source, target = (
            _get_by_path(out, self.path),
            _get_by_path(out, self.target_path),
        )
        return dot_rows(source, target, pairs)

    def select_predictions(self, out: Any, index: Tensor | None) -> Tensor:
        """The predictions ``[n, C]`` for the examples ``index``, or for all rows."""
        rows = self.get_rows(out, index)
        rows = (
            rows.reshape(-1, self.width) if self.width else rows.reshape(len(rows), -1)
        )
        if index is None or self.level == 'link':
            return rows
        return rows.index_select(0, index)


def _get_by_path(out: Any, path: list[Any]) -> Tensor:
    for key in path:
        out = out[key]
    return out

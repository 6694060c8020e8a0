"""The recent outputs of a transform, found by the content of their input."""

from typing import Any

from .data.edge_attributes import find_edge_attributes
from .data.to_pyg import OutputEdges
from .parts.model import G2GModel
from .parts.proposals import Proposal
from .utils.cache import SizeLimitedCache
from .utils.digest import compute_digest, summarize_tensor

_INPUT_ATTRIBUTES = (
    'x',
    'pos',
    'num_nodes',
    'batch',
    'edge_index',
    'edge_weight',
    'edge_type',
)


class OutputCache(SizeLimitedCache):
    @staticmethod
    def compute_key(model: G2GModel, data: Any, fingerprint: int) -> int:
        """Hashes the values, because tensors can be changed in place."""
        reads_all = not all(isinstance(p, Proposal) for p in model.proposals)
        values = [
            (store._key, name, value)
            for store in data.stores
            for name, value in store.items()
            if name in _INPUT_ATTRIBUTES or reads_all
        ]
        traced = [bool(find_edge_attributes(data, store)) for store in data.edge_stores]
        dtype = str(model.strength.dtype)
        return compute_digest(fingerprint, dtype, traced, summarize_tensor(values))

    def put_output(self, key: int, output: list[OutputEdges] | None) -> list[Any]:
        """Returns the entry, a list of one, to tell ``None`` from a miss."""
        self.put(key, [output], sum(len(edges.factor) for edges in output or ()))
        return [output]

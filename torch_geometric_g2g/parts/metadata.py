"""The part of a G2G model's state that is no tensor."""

import json
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..data.schema import Schema
from ..weighting.readout import Readout


@dataclass
class Metadata:
    stage: Literal['untrained', 'pretrained', 'fitted'] = 'untrained'
    #: The node types and relations of the fit. Before a fit, feature spaces are
    #: fitted on each input.
    schema: Schema | None = None
    #: Where the fitted inner model has its predictions.
    readout: Readout | None = None
    #: Whether the data of the fit had edges. If not, neighbours are its control.
    has_given_edges: bool = False
    #: The edge attributes with several columns that scale the model's messages.
    weight_attributes: tuple[str, ...] = ()
    #: Whether the inner learner is invariant to the scale of the weights.
    is_scale_free: bool = False
    #: ``keep_ratio`` and ``add_ratio`` of sparse retention.
    retention_ratios: tuple[float, float] = (0.1, 0.5)
    #: Whether pairs that few paths connect start with a low weight.
    uses_path_prior: bool = False
    #: Whether learned weights multiply the given ones, instead of replacing them.
    is_relative: bool = True
    #: Whether types are sorted, ties go by rank, and large offsets are subtracted.
    is_canonical: bool = True
    #: The fingerprint of a migrated state, and the one with which it marked data.
    fingerprint_alias: tuple[int, int] | None = None
    #: Selects the formulas of same-class edges and of the path prior. Formats before 5
    #: have no such entry, and revision 0.
    revision: int = 1

    def to_dict(self) -> dict[str, Any]:
        values = {
            k: dict(vars(v)) if is_dataclass(v) else v for k, v in vars(self).items()
        }
        if not self.revision:
            del values['revision']  # The fingerprint hashes these entries.
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> 'Metadata':
        values = {'revision': 0} | values
        out = cls(**values)
        out.schema = values['schema'] and Schema(**values['schema'])
        out.readout = values['readout'] and Readout(**values['readout'])
        out.weight_attributes = tuple(out.weight_attributes)
        return out


def encode_json(values: dict[str, Any]) -> Tensor:
    """Returns JSON text as bytes, which any ``state_dict`` format can hold."""
    return torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8)


def decode_json(encoded: Any) -> dict[str, Any]:
    return json.loads(bytes(torch.as_tensor(encoded, device='cpu').tolist()))

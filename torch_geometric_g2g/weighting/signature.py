"""Calls a model with the attributes of a ``Data`` that its ``forward`` names."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import Sequential
from torch_geometric.nn.models.basic_gnn import BasicGNN

from .errors import build_model_error, build_unused_graph_error, check_layers
from .introspection import get_signature
from .replica import unwrap_compiled

Forward = Callable[[nn.Module, Any], Any]

_ALIASES = {'adj_t': 'edge_index', 'adj': 'edge_index', 'edge_weights': 'edge_weight'}
_KNOWN = {'x', 'edge_index', 'edge_weight', 'edge_attr', 'edge_label_index', 'pos'}
_Parameter = inspect.Parameter


def get_forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    model = unwrap_compiled(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise build_model_error(
            '', model, 'is scripted, which hides its layers. Pass the module itself'
        )
    if isinstance(model, Sequential):
        kind = _Parameter.POSITIONAL_OR_KEYWORD
        return [_Parameter(name, kind) for name in model.signature.param_dict]
    found = list(get_signature(model.forward).parameters.values())
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(named) < 2 and any(p.kind is p.VAR_POSITIONAL for p in found):
        return [_Parameter(name, _Parameter.POSITIONAL_ONLY) for name in ('x', 'adj')]
    return named


def get_attribute_name(parameter: inspect.Parameter) -> str:
    name = parameter.name.removesuffix('_dict')
    return _ALIASES.get(name, name)


class SignatureCaller:
    """The default ``forward``. ``names`` maps the model's parameters to
    attributes, and is ``None`` for a model that takes the whole ``Data``.
    """

    def __init__(self, model: nn.Module, attributes: set[str]) -> None:
        self.parameters = parameters = get_forward_parameters(model)
        check_layers(model)
        names = {p.name: get_attribute_name(p) for p in parameters}
        required = [p.name for p in parameters if p.default is p.empty]
        self.names: dict[str, str] | None = None
        if 'edge_index' not in names.values() and len(required) == 1:
            if required[0] == 'x' or not any(
                'edge_index' in str(get_signature(module.forward))
                or hasattr(module, 'propagate')
                for module in model.modules()
            ):
                raise build_unused_graph_error(model)
            return

        # Under other names, the first two arguments are features and edges.
        for p, role in zip(parameters, ('x', 'edge_index'), strict=False):
            attribute = names[p.name]
            if role not in names.values() and attribute not in _KNOWN | attributes:
                names[p.name] = role
        # A loader's `batch_size` counts seed nodes, and a model's counts graphs.
        excluded = {'batch_size'}
        stock = unwrap_compiled(model)
        if isinstance(stock, BasicGNN) and not getattr(stock.convs[0], 'edge_dim', 0):
            excluded.add('edge_attr')
        self.names = {
            name: attribute
            for name, attribute in names.items()
            if name in required or attribute not in excluded
        }
        for name in required:
            if names[name] not in attributes | {'x', 'edge_index', *_DEFAULT_BUILDERS}:
                raise build_model_error(
                    '',
                    model,
                    f"requires the argument '{name}', which 'data' does not have. "
                    f"Set 'data.{names[name]}', or pass 'forward'",
                )

    def __call__(self, model: nn.Module, data: Any, /, **kwargs: Any) -> Any:
        """``kwargs`` go to the model, in place of any attribute."""
        if self.names is None:
            return model(data, **kwargs)
        args: list[Any] = []
        for p in self.parameters:
            if p.name not in self.names and p.name not in kwargs:
                continue
            value = kwargs.pop(p.name, None)
            if value is None:
                value = read_attribute(data, self.names[p.name], p.default is p.empty)
            if p.name == 'edge_label_index' and isinstance(value, dict):
                (value,) = value.values()
            if p.default is p.empty and p.kind is not p.KEYWORD_ONLY:
                args.append(value)
            elif value is not None or p.default is p.empty:
                kwargs[p.name] = value
        return model(*args, **kwargs)


def _build_unit_weights(store: Any, like: torch.dtype) -> torch.Tensor:
    return torch.ones_like(store.edge_index[0], dtype=like)


def _build_single_graph_batch(store: Any, like: torch.dtype) -> torch.Tensor | None:
    return (
        store.edge_index.new_zeros(store.num_nodes) if 'edge_index' in store else None
    )


_DEFAULT_BUILDERS = {
    'edge_weight': _build_unit_weights,
    'batch': _build_single_graph_batch,
}


def read_attribute(data: Any, name: str, required: bool = False) -> Any:
    if name == 'edge_index' and name not in data:
        name = 'adj_t'
    if isinstance(data, HeteroData):
        if name in data._global_store:
            return data._global_store[name]
        found = data.collect(name, allow_empty=True)
        if name == 'edge_weight' and (required or found):
            like = next(iter(found.values()), torch.empty(0, device='cpu')).dtype
            for key, store in data.edge_items():
                found.setdefault(key, _build_unit_weights(store, like))
        return found if found or required else None
    if name in data:
        return data[name]
    if required and name in _DEFAULT_BUILDERS:
        like = torch.result_type(data.x, 1.0) if 'x' in data else torch.float32
        return _DEFAULT_BUILDERS[name](data, like)
    return None

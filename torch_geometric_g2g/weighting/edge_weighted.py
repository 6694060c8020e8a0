import copy
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from ..data.adjacency import as_edge_index
from ..data.to_pyg import split_weights
from ..utils.cache import SizeLimitedCache
from .fast.sparse_feature_cache import get_cached_sparse_features
from .inputs import Inputs, cast_for_model, get_float_dtype
from .probe import build_runnable_sample, probe_model
from .replica import ModuleReplicas
from .runner import Plan, Runner
from .signature import Forward, SignatureCaller, read_attribute
from .traceable import is_traceable, run_traceable

_probing = threading.RLock()  # The first probe of a lazy model sets its sizes.


class EdgeWeighted(nn.Module):
    r"""Makes an unmodified PyG model obey edge weights.

    Stock :class:`~torch_geometric.nn.models.GAT`,
    :class:`~torch_geometric.nn.models.GIN` and
    :class:`~torch_geometric.nn.models.GraphSAGE` accept :obj:`edge_weight` and
    ignore it. Through this wrapper, weights of 1 give the model's own output,
    a weight of 0 gives its output without that edge, and the output can be
    differentiated twice with respect to the weights. They multiply any weight
    that the model passes to a layer itself.

    The first call tests both claims on a tiny graph, and raises an
    :class:`UnsupportedModelError` that names the layer if either fails. The
    wrapper shares the model's parameters, and changes nothing else in it. The
    model's other attributes and methods, such as :obj:`reset_parameters`, are
    available on the wrapper, and are not weighted.

    Args:
        model (torch.nn.Module): Any PyG model.
        forward (callable, optional): :obj:`forward(model, data)`, for a model
            that neither takes a :obj:`Data` nor names its attributes.

    Example:
        >>> from torch_geometric.nn import GIN
        >>> model = GIN(4, 16, num_layers=2, out_channels=3)
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> out = EdgeWeighted(model)(x, edge_index, torch.tensor([1., 0.]))
        >>> torch.allclose(out, model(x, edge_index[:, :1]), atol=1e-6)
        True
    """

    _forward: Forward | None = None
    _plan: Plan | None = None

    def __init__(self, model: nn.Module, forward: Forward | None = None) -> None:
        super().__init__()
        self.model, self._forward = model, forward
        self.training = model.training

    def forward(
        self,
        x: Any = None,
        edge_index: Any = None,
        edge_weight: Any = None,
        **kwargs: Any,
    ) -> Any:
        r"""Runs the model on the weighted graph, and returns what it returns.

        Args:
            x: Node features :obj:`[N, F]`, dense or sparse; a dictionary of
                them by node type; :obj:`None`; or a whole :obj:`Data` or
                :obj:`HeteroData`, whose :obj:`edge_weight` are the weights.
            edge_index: Edges :obj:`[2, E]`, or a sparse :obj:`adj_t` whose
                values are the weights; or a dictionary of them by edge type.
            edge_weight: Weights :obj:`[E]` in :math:`[0, 1]`, or a dictionary
                of them. (default: all 1)
            **kwargs: Passed on to the model.
        """
        if (
            torch.compiler.is_compiling()
            and isinstance(x, Tensor)
            and isinstance(edge_index, Tensor)
            and edge_index.layout == x.layout == torch.strided
            and not kwargs
            and self._forward is None
            and is_traceable(self.model)
        ):
            return run_traceable(self.model, x, edge_index, edge_weight)
        return self._run_eagerly(x, edge_index, edge_weight, kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == 'model' or name.startswith('_'):
                raise
        return getattr(self.model, name)

    @torch.compiler.disable
    def _run_eagerly(
        self, x: Any, edge_index: Any, edge_weight: Any, kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(x, (Data, HeteroData)):
            data, weights = split_weights(x)
        else:
            data, weights = _as_data(x, edge_index, edge_weight)
        forward = self._build_forward(data, kwargs)
        inputs = build_model_inputs(self.model, data, weights)
        if self._plan is None:
            self._plan = build_plan(self.model, forward, inputs)
        result_cache = vars(self).setdefault('_features', SizeLimitedCache())
        inputs.sparse = get_cached_sparse_features(inputs.data, result_cache)
        if self._plan.caches:
            return Runner(self.model, self._plan)(forward, inputs)

        # What the model stores in an attribute, such as its attention, stays.
        before: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []

        def on_replicas(replicas: ModuleReplicas) -> None:
            before.extend(
                (module, replica, dict(vars(replica)))
                for module, replica in replicas.items()
            )

        out = Runner(self.model, self._plan)(forward, inputs, on_replicas=on_replicas)
        for module, replica, old in before:
            for key, value in vars(replica).items():
                if old.get(key, old) is not value:
                    vars(module)[key] = value
        return out

    def _build_forward(self, data: Any, kwargs: dict[str, Any]) -> Forward:
        """Tensors go into ``data``, where the probe can cut them to size."""
        others = {}
        for name, value in kwargs.items():
            if isinstance(data, HeteroData) and isinstance(value, dict):
                data.set_value_dict(name.removesuffix('_dict'), value)
            elif isinstance(value, Tensor) or name.startswith('num_sampled_'):
                data[name] = value
            else:
                others[name] = value
        if self._forward is not None:
            for name, value in others.items():
                data[name] = value
            return self._forward
        caller = SignatureCaller(self.model, {*data.keys(), *others})
        named = {p.name for p in caller.parameters}
        is_whole = caller.names is None
        # These reach the model under the name that they were passed by.
        forwarded = [
            n for n in kwargs if n not in others and (n in named or not is_whole)
        ]

        def forward(model: nn.Module, data: Any) -> Any:
            values = {
                name: read_attribute(data, name.removesuffix('_dict'))
                for name in forwarded
            }
            return caller(model, data, **values, **others)

        return forward

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self.model})'


def build_plan(model: nn.Module, forward: Forward, inputs: Inputs) -> Plan:
    device = inputs.graphs[0].weight.device
    with _probing, torch.autocast(device.type, enabled=False):
        return probe_model(
            model, forward, build_runnable_sample(model, forward, inputs.data, device)
        )


def _as_data(x: Any, edge_index: Any, weight: Any) -> tuple[Any, list[Tensor | None]]:
    if edge_index is None:
        raise TypeError("'edge_index' is missing. Pass it, or a Data in place of 'x'")
    if not isinstance(edge_index, dict):
        edge_index, value = as_edge_index(edge_index)
        data = Data(x, edge_index)
        if x is None:
            data.num_nodes = int(edge_index.max()) + 1 if edge_index.numel() else 0
        return data, [value if weight is None else weight]

    hetero, weights = HeteroData(), []
    hetero.set_value_dict('x', x or {})
    if unknown := set(weight or {}) - set(edge_index):
        raise ValueError(
            f"'edge_weight' has the edge type {unknown.pop()}, but no edges"
        )
    for key, edges in edge_index.items():
        hetero[key].edge_index, value = as_edge_index(edges)
        weights.append((weight or {}).get(key, value))
        for kind, ends in zip(key[::2], hetero[key].edge_index, strict=True):
            if 'x' not in hetero[kind]:
                count = int(ends.max()) + 1 if len(ends) else 0
                hetero[kind].num_nodes = max(hetero[kind].get('num_nodes', 0), count)
    return hetero, weights


def build_model_inputs(
    model: nn.Module, data: Any, weights: list[Tensor | None]
) -> Inputs:
    """Checks the weights, and gives them and ``data`` the model's precision."""
    data, checked = copy.copy(data), []
    for store in data.stores:
        for name, value in list(store.items()):
            store[name] = cast_for_model(model, name, value)
    stores = [store for store in data.edge_stores if 'edge_index' in store]
    for store, weight in zip(stores, weights, strict=True):
        count = store.edge_index.size(1)
        if weight is None:
            weight = torch.ones_like(store.edge_index[0])
        elif weight.numel() != count:
            raise ValueError(
                f"'edge_weight' has {weight.numel()} values for {count} edges. "
                "Pass one weight for each column of 'edge_index'"
            )
        elif not ((weight >= 0) & weight.isfinite()).all():
            raise ValueError(
                "'edge_weight' has negative, NaN or infinite values. "
                'Weights are strengths in [0, 1]'
            )
        default = torch.result_type(weight, 1.0)
        checked.append(weight.flatten().to(get_float_dtype(model, default)))
    return Inputs.from_data(data, checked)

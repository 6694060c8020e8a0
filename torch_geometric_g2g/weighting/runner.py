"""Runs a replica of a model, with a rule on each of its layers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch_geometric.nn.aggr import MultiAggregation

from .activation_checkpointing import disable_reentrant_checkpoints
from .fast.lazy_tensor import materialize
from .inputs import Inputs
from .layer_rules import UNetRule, select_rule
from .replica import ModuleReplicas, bind_weakly, unwrap_compiled
from .rule import Rule
from .scope import Scope
from .signature import Forward
from .weighted_utils import call_in_scope, get_weighted_methods


@dataclass
class Plan:
    """What the probe finds out about a model."""

    #: Layers that take ``edge_weight`` but do not honour it.
    by_message: set[str] = field(default_factory=set)
    #: Whether the model makes its edges undirected.
    symmetrizes: bool = False
    #: Whether it keeps something of one graph for the next.
    caches: bool = False


class Runner:
    def __init__(self, model: nn.Module, plan: Plan | None = None) -> None:
        self.model, self.plan = model, plan or Plan()
        #: The layers by name, each with its rule.
        self.layers: dict[str, tuple[nn.Module, type[Rule]]] = {}
        self._counting: list[Any] = []
        seen: set[nn.Module] = set()
        module: Any
        for name, module in model.named_modules():
            if module in seen or unwrap_compiled(module) is not module:
                continue
            kind: Any = type(module)
            rule = Rule if name in self.plan.by_message else select_rule(module)
            if rule is not None:
                self.layers[name] = module, rule
            if rule is UNetRule:
                seen.update(module.modules())
            elif rule is not None and not rule.weights_messages:
                aggregation: Any = module.aggr_module
                seen.update(aggregation.modules() if aggregation else ())
            elif get_weighted_methods(kind):
                self._counting.append(module)

    def __call__(
        self,
        forward: Forward,
        inputs: Inputs,
        replace: dict[int, Tensor] | None = None,
        training: bool | None = None,
        on_replicas: Callable[[ModuleReplicas], None] | None = None,
    ) -> Any:
        """``replace`` and ``training`` are for :class:`ModuleReplicas`, and
        ``on_replicas`` gets those before they run.
        """
        replicas = ModuleReplicas(self.model, replace, training)
        if not inputs.graphs:
            if on_replicas is not None:
                on_replicas(replicas)
            return materialize(forward(replicas.root, inputs.copy_data()))
        scope = Scope(
            inputs.graphs, inputs.blocks, self.plan.symmetrizes, inputs.in_chunks
        )
        for module in self._counting:
            replica = replicas[module]
            if isinstance(replica, MultiAggregation):
                # Fused aggregations do not go through `reduce`.
                vars(replica)['fused_aggr'] = None
            for name, method in get_weighted_methods(module.__class__).items():
                vars(replica)[name] = bind_weakly(
                    partial(call_in_scope, scope, method), replica
                )
        for name, (layer, rule) in self.layers.items():
            rule(name, replicas[layer], scope)
        if on_replicas is not None:
            on_replicas(replicas)
        with disable_reentrant_checkpoints():
            return materialize(forward(replicas.root, inputs.copy_data()))

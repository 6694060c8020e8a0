"""Tests on a tiny graph whether a model obeys the weights."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..data.edge_attributes import find_edge_attributes
from .errors import (
    UnsupportedModelError,
    build_model_error,
    build_unused_graph_error,
    build_weighting_error,
    check_layers,
)
from .fast.dropout import FastDropout, replace_dropout_modules
from .fast.receptive_field import Stack, is_one_hop
from .fast.switch import is_fast
from .inputs import Inputs, get_float_dtype
from .layer_rules import NativeRule
from .probe_graph import ISOLATED_NODE, build_probe_inputs, remove_low_weight_edges
from .replica import (
    ModuleReplicas,
    clone_model,
    get_cache_overrides,
    override_attributes,
)
from .runner import Plan, Runner
from .signature import Forward, SignatureCaller

Trace = list[tuple[str, Tensor]]
_NO_INPUTS = {'x', 'edge_index', 'y', 'batch', 'ptr', 'num_nodes'}
_MODEL_ERRORS = (RuntimeError, LookupError, ValueError, AssertionError, AttributeError)


def collect_tensors(out: Any) -> list[Tensor]:
    if isinstance(out, (tuple, list, dict)):
        parts = out.values() if isinstance(out, dict) else out
        return [tensor for part in parts for tensor in collect_tensors(part)]
    return [out] if isinstance(out, Tensor) and out.is_floating_point() else []


def _trace_layers(
    runner: Runner, call: Callable[[Callable[[ModuleReplicas], None]], Any]
) -> Trace:
    """The outputs of the layers in their order, then the model's."""
    outputs: Trace = []

    def record(name: str, layer: Any, args: Any, out: Any) -> None:
        # What follows the first item of a tuple may have a row for each edge.
        out = out[0] if isinstance(out, (tuple, list)) else out
        outputs.extend((name, tensor.clone()) for tensor in collect_tensors(out))

    def on_replicas(replicas: ModuleReplicas) -> None:
        for name, (layer, _) in runner.layers.items():
            hooks = OrderedDict(layer._forward_hooks)
            hooks[-1] = partial(record, name)
            vars(replicas[layer])['_forward_hooks'] = hooks

    record('', None, None, call(on_replicas))
    return outputs


def _trace_unweighted(runner: Runner, forward: Forward, *samples: Inputs) -> Trace:
    """Calls one replica on each sample in turn, and traces the last call."""

    def call(on_replicas: Callable[[ModuleReplicas], None]) -> Any:
        replicas = ModuleReplicas(runner.model, training=False)
        for sample in samples[:-1]:
            forward(replicas.root, sample.copy_data())
        on_replicas(replicas)
        return forward(replicas.root, samples[-1].copy_data())

    return _trace_layers(runner, call)


def _trace_weighted(runner: Runner, forward: Forward, sample: Inputs) -> Trace:
    return _trace_layers(runner, partial(runner, forward, sample, None, False))


def are_close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.numel() == 0:
        return a.shape == b.shape
    # A GPU may multiply with TF32, which has ten bits.
    tolerance = max(1e-2 if a.is_cuda else 1e-3, 16 * torch.finfo(a.dtype).eps)
    a, b = torch.stack([a, b.to(a.dtype)]).cpu()
    scale = float(b.nan_to_num().abs().max())
    return a.allclose(b, 0, tolerance * scale, True)


def _find_first_difference(a: Trace, b: Trace) -> str | None:
    for (name, u), (_, v) in zip(a, b, strict=False):
        if not are_close(u, v):
            return name
    return None if len(a) == len(b) else ''


def _set_lazy_sizes(model: nn.Module, forward: Forward, sample: Inputs) -> None:
    if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
        with ExitStack() as stack:
            for module in model.modules():
                values = get_cache_overrides(module)
                stack.enter_context(
                    override_attributes(module, training=False, **values)
                )
            forward(model, sample.copy_data())


def build_runnable_sample(
    model: nn.Module, forward: Forward, data: Any, device: torch.device
) -> Inputs:
    """A tiny graph on which the unwrapped model runs. Lazy layers get their sizes."""
    check_layers(model)

    def build_sample(all_nodes: bool) -> Inputs:
        sample = build_probe_inputs(data, get_float_dtype(model), all_nodes).to(device)
        _set_lazy_sizes(model, forward, sample)
        forward(ModuleReplicas(model, training=False).root, sample.copy_data())
        return sample

    with torch.no_grad():
        try:
            return build_sample(False)
        except _MODEL_ERRORS:
            return build_sample(True)  # The model may have parameters for each node.


@torch.no_grad()
def probe_model(
    model: nn.Module, forward: Forward, sample: Inputs, is_perturbed: bool = False
) -> Plan:
    """Checks both invariants, or raises an error that names the layer."""
    runner, part = Runner(model), remove_low_weight_edges(sample)
    ones = Inputs.from_data(
        sample.data, [torch.ones_like(g.weight) for g in sample.graphs]
    )
    on_all, on_part = (
        _trace_unweighted(runner, forward, inputs) for inputs in (sample, part)
    )
    if (
        _find_first_difference(on_all, _trace_unweighted(runner, forward, sample))
        is not None
    ):
        raise build_model_error(
            '',
            model,
            'has a random output in eval mode. Use torch.nn.Dropout instead of '
            "F.dropout, whose 'training' argument 'to_hetero' stores as a constant",
        )
    if _find_first_difference(on_all, on_part) is None:
        if is_perturbed:
            raise build_unused_graph_error(model)
        # Zero initialisation or weight decay may have switched the messages off.
        model, generator = clone_model(model), torch.Generator().manual_seed(0)
        for p in model.parameters():
            if not is_lazy(p) and p.is_floating_point():
                noise = torch.randn(p.shape, generator=generator, device='cpu')
                p.add_(noise.to(p), alpha=0.1)
        return probe_model(model, forward, sample, is_perturbed=True)
    try:
        again = _trace_unweighted(runner, forward, sample, part)
        plan = Plan(caches=_find_first_difference(again, on_part) is not None)
    except _MODEL_ERRORS:
        plan = Plan(caches=True)

    def find_failing_layer(plan: Plan) -> str | None:
        for inputs, expected in ((ones, on_all), (sample, on_part)):
            outputs = _trace_weighted(Runner(model, plan), forward, inputs)
            if (name := _find_first_difference(outputs, expected)) is not None:
                return name
        return None

    while (name := find_failing_layer(plan)) is not None:
        if find_failing_layer(other := replace(plan, symmetrizes=True)) is None:
            return other
        layer, rule = Runner(model, plan).layers.get(name, (model, None))
        if rule is None or not issubclass(rule, NativeRule):
            raise build_weighting_error(name, layer)
        plan.by_message.add(name)
    return plan


@torch.no_grad()
def find_stack(runner: Runner, forward: Forward, sample: Inputs) -> Stack:
    """Returns the layers in order if the model is a plain stack of them, with
    nothing in between that mixes nodes and no input but ``x`` and the edges.

    This runs the model in training mode, so it moves any running statistics.
    """
    layers, used = dict(runner.layers), set(sample.data.keys())
    if isinstance(forward, SignatureCaller) and forward.names is not None:
        used &= set(forward.names.values())
    if not (
        is_fast()
        and all(name in _NO_INPUTS or name.endswith('_mask') for name in used)
        and all(is_one_hop(layer) for layer, _ in layers.values())
    ):
        return {}
    nodes = torch.tensor([ISOLATED_NODE, 5, 2], device=sample.graphs[0].weight.device)
    try:
        *outputs, (_, expected) = _trace_weighted(runner, forward, sample)
        stack: Stack = {}
        for name, _ in outputs:
            layer, rule = layers.pop(name)
            stack[name] = partial(rule.prepare, layer)
        out = runner(forward, sample.crop_to_nodes(stack, nodes), training=False)
        # Whatever mixes nodes, such as batch statistics, spreads the NaN.
        data = copy.copy(sample.data)
        data.x = data.x.index_fill(0, nodes[:1], torch.nan)
        corrupted = replace(sample, data=data).crop_to_nodes(stack, nodes)
        poisoned = runner(forward, corrupted, training=True)
        exact = are_close(out, expected[nodes]) and poisoned[1:].isfinite().all()
    except (*_MODEL_ERRORS, TypeError, UnsupportedModelError):
        return {}  # A skip connection, say, or a layer that is used twice.
    return stack if exact else {}


@torch.no_grad()
def find_weight_attributes(
    model: nn.Module, forward: Forward, sample: Inputs
) -> tuple[str, ...]:
    """The edge attributes with several columns whose zeros switch all messages off."""
    runner = Runner(model)

    def ignores_edges(zeroed: str | None) -> bool:
        data = copy.copy(sample.data)
        for store in data.edge_stores:
            # A given self-loop would replace the one that a layer adds.
            source, target = store.edge_index
            store.edge_index = torch.stack([source, target * (source != target)])
            if zeroed in store:
                store[zeroed] = torch.zeros_like(store[zeroed])
        whole = replace(sample, data=data)
        a, b = (
            _trace_unweighted(runner, forward, inputs)
            for inputs in (whole, remove_low_weight_edges(whole))
        )
        return _find_first_difference(a, b) is None

    names = {
        name
        for store in sample.data.edge_stores
        for name in find_edge_attributes(sample.data, store)
        if isinstance(store[name], Tensor)
        and store[name].dim() == 2
        and store[name].is_floating_point()
    }
    found = [name for name in sorted(names) if ignores_edges(name)]
    return () if found and ignores_edges(None) else tuple(found)


@torch.no_grad()
def has_functional_dropout(runner: Runner, forward: Forward, sample: Inputs) -> bool:
    with FastDropout() as mode:
        runner(forward, sample, training=False, on_replicas=replace_dropout_modules)
    return mode.used

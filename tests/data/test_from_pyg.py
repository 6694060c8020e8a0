"""Input as users have it gives the clean result; bad input names its cause."""

from functools import cache, partial

import pytest
import torch
from helpers import (
    assert_same_graph,
    assert_same_state,
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from models import IN, OUT
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCN, global_mean_pool

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner, paper


def clean(counts=False):
    """Features are whole numbers, so that every dtype holds them exactly."""
    data = build_graph(90)
    data.x = (50 * data.x).round()
    if counts:
        generator = torch.Generator().manual_seed(0)
        topic = (torch.arange(150) % OUT == data.y[:, None]) * 0.15 + 0.05
        data.x = torch.poisson(topic, generator)
        data.x[0] = 0
    return data


@cache
def expected(inner, counts=False):
    trainer = fit_quick_trainer(clean(counts), inner)
    return trainer.transform(clean(counts)), trainer.predict(clean(counts))


def shuffle(edge_index):
    return edge_index[:, torch.randperm(edge_index.size(1))]


def convert_masks(data, form):
    return {key: form(data[key]) for key in ('train_mask', 'val_mask')}


FORMS = {
    'unsorted': lambda d: dict(edge_index=shuffle(d.edge_index)),
    'int32 edges': lambda d: dict(edge_index=d.edge_index.int()),
    'EdgeIndex': lambda d: dict(edge_index=EdgeIndex(d.edge_index.contiguous())),
    'counts as weights': lambda d: dict(edge_weight=torch.full((d.num_edges, 1), 1)),
    'edge_attr': lambda d: dict(edge_attr=torch.rand(d.num_edges, 2)),
    'sparse x': lambda d: dict(x=d.x.to_sparse()),
    'CSR x': lambda d: dict(x=d.x.to_sparse_csr()),
    'integer x': lambda d: dict(x=d.x.long()),
    'half x': lambda d: dict(x=d.x.half()),
    'double x': lambda d: dict(x=d.x.double()),
    'x with gradients': lambda d: dict(x=d.x.clone().requires_grad_()),
    'column of labels': lambda d: dict(y=d.y[:, None].int()),
    'one-hot labels': lambda d: dict(y=torch.eye(OUT)[d.y]),
    '-1 labels': lambda d: dict(
        y=d.y.masked_fill(d.test_mask, -1), train_mask=~d.val_mask, test_mask=None
    ),
    'NaN labels': lambda d: dict(
        y=d.y.where(~d.test_mask, torch.nan), train_mask=~d.val_mask, test_mask=None
    ),
    'ids as masks': lambda d: convert_masks(
        d, lambda m: m.nonzero()[:, 0].flip(0).int()
    ),
    'lists as masks': lambda d: convert_masks(d, lambda m: m.nonzero()[:, 0].tolist()),
    'bytes as masks': lambda d: convert_masks(d, lambda m: m.byte()),
}


@pytest.mark.parametrize('inner', ['laplacian', 'GCN: lazy sizes'])
@pytest.mark.parametrize('counts', [False, True])
@settings(max_examples=12)
@given(st.lists(st.sampled_from(list(FORMS)), min_size=2, max_size=5))
def test_mixed_forms_give_the_clean_result(inner, counts, names):
    values = {}
    for name in sorted(names, key=lambda name: name in ('-1 labels', 'NaN labels')):
        values.update(FORMS[name](clean(counts)))
    if 'edge_index' in values:
        values.pop('edge_weight', None), values.pop('edge_attr', None)
    check_form(inner, counts, values)


@pytest.mark.parametrize('name', FORMS)
def test_each_form_gives_the_clean_result(name):
    check_form('GCN', False, FORMS[name](clean()))


def check_form(inner, counts, values):
    data = replace_attributes(clean(counts), **values)
    trainer, (graph, out) = fit_quick_trainer(data, inner), expected(inner, counts)
    assert_same_graph(trainer.transform(data), graph, 1e-4)
    assert_close(trainer.predict(data), out, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize('counts', [False, True])
@settings(max_examples=4)
@given(st.integers(0, 10**6))
def test_units_and_constant_columns_do_not_matter(counts, seed):
    torch.manual_seed(seed)
    x = clean(counts).x
    x = x * 10 ** (5 * torch.rand(x.size(1))) + (0 if counts else 1000)
    data = replace_attributes(
        clean(counts), x=torch.cat([torch.full((90, 1), 3.0), x], 1)
    )
    assert_same_graph(
        fit_quick_trainer(data).transform(data), expected('laplacian', counts)[0], 1e-2
    )


def test_offsets_do_not_matter_beside_one_hot_columns():
    x, dummies = clean().x, torch.eye(45).repeat(2, 1)
    a, b = (
        replace_attributes(clean(), x=torch.cat([x + shift, dummies], 1))
        for shift in (0.5, 2000)
    )
    assert_same_graph(
        fit_quick_trainer(a).transform(a), fit_quick_trainer(b).transform(b), 1e-2
    )


@given(st.floats(1e-6, 1e9))
@settings(max_examples=4)
def test_the_output_has_the_scale_of_the_given_weights(scale):
    data = clean()
    weight = 1.0 + data.edge_index.sum(0) % 5
    a, b = (
        replace_attributes(data, edge_weight=w)
        for w in (weight, weight.double() * scale)
    )
    a, b = (fit_quick_trainer(graph).transform(graph) for graph in (a, b))
    assert_same_graph(
        a, replace_attributes(b, edge_weight=(b.edge_weight / scale).float()), 1e-3
    )


def test_labels_from_one_and_a_chosen_split():
    data = clean()
    data.update(convert_masks(data, lambda mask: torch.stack([~mask, mask], 1)))
    trainer = build_quick_trainer()
    trainer.fit(replace_attributes(data, y=data.y + 1), split=1)
    out = trainer.predict(data)
    assert out[:, 1:].equal(expected('laplacian')[1]) and (out.argmax(1) > 0).all()


@pytest.mark.parametrize('inner', ['laplacian', 'GAT', 'GIN'])
@pytest.mark.parametrize('mask', ['train_mask', 'val_mask'])
def test_tiny_graph_with_a_singleton_class_and_isolated_nodes(inner, mask):
    data = Data(
        torch.randn(8, IN), torch.tensor([[0, 2], [1, 3]]), y=torch.arange(8) % 2
    )
    data.train_mask, data.val_mask = torch.arange(7).split([4, 3])
    data.y[data[mask][0]] = 2
    out = fit_quick_trainer(data, inner).predict(data)
    assert out.shape == (8, OUT) and out.isfinite().all()


@pytest.mark.parametrize(
    'config', [{}, dict(num_neighbors=0), dict(pair_features=False)]
)
@pytest.mark.parametrize('inner', ['laplacian', 'GCN'])
def test_featureless_and_edgeless(data, config, inner):
    data = replace_attributes(data, x=torch.ones_like(data.x), edge_index=None)
    assert (
        fit_quick_trainer(data, inner, G2GTransform(**config))
        .predict(data)
        .isfinite()
        .all()
    )


def at(tensor, index, value):
    tensor = tensor.to(torch.result_type(tensor, value), copy=True)
    tensor[index] = value
    return tensor


BAD_DATA = [
    (lambda d: dict(x=None), "'data.x' is missing"),
    (
        lambda d: dict(x=at(d.x, (5, 2), torch.nan)),
        'NaN or infinite at node 5, column 2',
    ),
    (
        lambda d: dict(x=at(0 * d.x, (5, 2), torch.inf)),
        'NaN or infinite at node 5, column 2',
    ),
    (lambda d: dict(x=d.x[:, 1:]), "'inner' fails on the 5 features"),
    (
        lambda d: dict(edge_weight=-torch.ones(d.num_edges)),
        "'edge_weight' has negative",
    ),
    (lambda d: dict(edge_weight=torch.ones(3)), "'edge_weight' has the shape"),
    (
        lambda d: dict(edge_index=at(d.edge_index, (0, 0), 120)),
        'node 120, out of range',
    ),
    (lambda d: dict(edge_index=at(d.edge_index, (0, 0), -1)), 'node -1, out of range'),
    (lambda d: dict(edge_index=d.edge_index.t()), "'edge_index' is a .* of shape"),
    (lambda d: dict(y=None), "'data.y' is missing"),
    (lambda d: dict(y=d.y[:1]), 'Graph-level labels'),
    (lambda d: dict(y=d.y + 1), 'out_channels=4'),
    (lambda d: dict(y=d.x[:, 0]), 'out_channels=1'),
    (lambda d: dict(y=0 * d.y), 'fewer than two classes'),
    (lambda d: dict(y=d.y.masked_fill(d.train_mask, -1)), 'no node with a known label'),
    (lambda d: dict(train_mask=None), "'data.train_mask' is missing"),
    (lambda d: dict(train_mask=d.train_mask & False), "'data.train_mask' is empty"),
    (lambda d: dict(train_mask=d.train_mask[1:]), 'Use 120 booleans'),
    (lambda d: dict(val_mask=torch.tensor([500])), 'ids out of range'),
    (
        lambda d: dict(val_mask=~d.test_mask),
        "'data.train_mask' and 'data.val_mask' overlap",
    ),
    (lambda d: dict(val_mask=d.val_mask[:, None].repeat(1, 4)), 'holds 4 splits'),
]


@pytest.mark.parametrize(('corrupt', 'message'), BAD_DATA)
def test_bad_data_is_rejected_and_preserves_the_state(data, g2g, corrupt, message):
    trainer, before = (
        build_quick_trainer('GCN', g2g, callback=pytest.fail),
        fit_quick_trainer(data).transform,
    )
    with pytest.raises(ValueError, match=message):
        trainer.fit(replace_attributes(data, **corrupt(data)))
    assert_same_state(g2g, before)
    assert_same_state(trainer.inner, build_quick_trainer('GCN').inner)


class Pools(GCN):
    def forward(self, x, edge_index):
        return global_mean_pool(super().forward(x, edge_index), None)


BAD_CALLS = [
    (lambda d: build_quick_trainer().fit(HeteroData()), 'no edge type'),
    (lambda d: G2GTransform()(HeteroData()), 'no edge type'),
    (lambda d: build_quick_trainer().fit(d.x), 'is a Tensor'),
    (
        lambda d: build_quick_trainer().fit(d, inner_mask=[1, 2], outer_mask=[2]),
        "'outer_mask' overlap",
    ),
    (
        lambda d: fit_quick_trainer(d).predict(replace_attributes(d, x=d.x[:, 1:])),
        '5 features.*fitted on 6',
    ),
    (
        lambda d: build_quick_trainer(transform=G2GTransform(9)).fit(d),
        'in_channels = 9',
    ),
    (
        lambda d: build_quick_trainer(Pools(IN, 4, 2, OUT)).fit(d),
        'one row for each node',
    ),
    (
        lambda d: build_quick_trainer('GCN', inner_optimizer=torch.optim.RMSprop).fit(
            d
        ),
        'RMSprop.*Use Adam',
    ),
    (
        lambda d: build_quick_trainer('GCN', hypergradient='implicit'),
        "'hypergradient'.*'unroll', 'direct'",
    ),
    (lambda d: build_quick_trainer(lr=3), 'BilevelTrainer.*lr'),
    (lambda d: build_quick_trainer(outer_steps=-1), "'outer_steps' must.*got -1"),
    (lambda d: build_quick_trainer(task='regresion'), "'task' must.*got 'regresion'"),
    (
        lambda d: build_quick_trainer(outer_optimizer='adam'),
        "'outer_optimizer' is not callable",
    ),
    (lambda d: G2GTransform(retain='nodes'), "'retain' must.*got 'nodes'"),
    (lambda d: G2GTransform(top_k=2.5), "'top_k' must.*got 2.5"),
    (lambda d: LaplacianRegInner(-1), "'lam' is -1"),
    (lambda d: BilevelTrainer(LaplacianRegInner(), G2GTransform()), 'in this order'),
    (partial(paper.trainer, inner='gat'), "'inner' must.*got 'gat'"),
]


@pytest.mark.parametrize(('call', 'message'), BAD_CALLS)
def test_bad_calls_are_rejected(data, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(data)

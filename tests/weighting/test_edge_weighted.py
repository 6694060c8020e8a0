import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import (
    EDGE,
    HIDDEN,
    IN,
    MODELS,
    OUT,
    OwnConv,
    Two,
    add_required_attributes,
    bare,
    logits,
    two,
)
from torch import nn
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops, scatter, to_torch_csr_tensor

from torch_geometric_g2g import EdgeWeighted, UnsupportedModelError
from torch_geometric_g2g.ops.sparse import SparseMatrix
from torch_geometric_g2g.weighting.replica import clone_model

every_model = pytest.mark.parametrize('name', MODELS)


def graph():
    """Directed and unsorted, with repeats, self-loops and two isolated nodes."""
    edges = torch.tensor([0, 1, 2, 3, 4, 5, 6, 9])[torch.randint(8, (2, 24))]
    edges = edges[:, edges[0] != edges[1]]
    edge_index = torch.cat([torch.tensor([[2, 5], [2, 5]]), edges, edges[:, :2]], 1)
    return torch.randn(10, IN, dtype=torch.double), edge_index


def run(weighted, data, weight):
    """Through the keyword form, with the attributes that the model uses."""
    model, names = weighted.model, ()
    if hasattr(model, 'call'):
        names = {'edge_attr', 'edge_type'} & set(data.keys())
    elif hasattr(model, 'table'):
        names = ['num_nodes']
    elif any(getattr(module, 'edge_dim', None) for module in model.modules()):
        names = ['edge_attr']
    others = {name: data[name] for name in names}
    return logits(weighted(data.x, data.edge_index, weight, **others))


@every_model
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6))
def test_unit_and_zero_weights_match_the_unwrapped_model(name, seed):
    torch.manual_seed(seed)
    model, data = (
        MODELS[name]().double().eval(),
        add_required_attributes(name, Data(*graph())),
    )
    weighted, ones = EdgeWeighted(model), torch.ones(data.num_edges)
    close = dict(rtol=1e-6, atol=1e-6)  # Some layers count in single precision.
    assert_close(run(weighted, data, ones), bare(clone_model(model), data), **close)

    keep = (torch.rand_like(ones) < 0.6) & (data.edge_index[1] != 3)
    keep[0] = False
    part = data.edge_subgraph(keep)
    assert_close(
        run(weighted, data, keep * ones), bare(clone_model(model), part), **close
    )

    weight = (torch.rand_like(ones) * keep).requires_grad_()
    out = run(weighted, data, weight)
    assert_close(out, run(weighted, part, weight[keep]))
    if name != 'GPSConv':  # The trainer picks the attention kernel that allows this.
        (grad,) = torch.autograd.grad(out.square().sum(), weight, create_graph=True)
        assert torch.autograd.grad(grad.square().sum(), weight)[0].isfinite().all()


@every_model
def test_a_weighted_call_does_not_modify_the_model(name):
    model, data = MODELS[name]().double(), add_required_attributes(name, Data(*graph()))
    bare(model, data)

    def attributes():
        return [
            {
                key: len(v) if 'hooks' in key else id(v)
                for key, v in vars(module).items()
                if key
                not in ('alpha', 'att_x', 'att_y', '_flat_weights', '_flat_weight_refs')
            }
            for module in model.modules()
        ]

    before, weighted = attributes(), EdgeWeighted(model)
    run(weighted, data, torch.rand(data.num_edges))
    assert attributes() == before
    assert list(map(id, weighted.parameters())) == list(map(id, model.parameters()))


def test_a_filled_cache_is_not_used():
    model, (x, edge_index) = MODELS['GCN: cached']().double(), graph()
    expected = copy.deepcopy(model)(x, edge_index[:, :5])
    model(x, edge_index)
    assert_close(EdgeWeighted(model)(x, edge_index[:, :5]), expected)


@pytest.mark.parametrize('name', ['GCN', 'GraphConv', 'ChebConv', 'SGConv'])
def test_layers_with_weights_of_their_own_keep_their_meaning(name):
    model, (x, edge_index) = MODELS[name]().double(), graph()
    weight = torch.rand(edge_index.size(1), dtype=torch.double)
    first, second = model.convs if name == 'GCN' else (model.first, model.second)
    expected = second(first(x, edge_index, weight).tanh(), edge_index, weight)
    assert_close(EdgeWeighted(model)(x, edge_index, weight), expected)
    assert_close(EdgeWeighted(model)(Data(x, edge_index, edge_weight=weight)), expected)


def test_weights_multiply_those_that_the_model_passes():
    name = 'GCN: weights in edge_attr'
    model, data = MODELS[name]().double(), add_required_attributes(name, Data(*graph()))
    weight, scaled = torch.rand(data.num_edges).double(), data.clone()
    scaled.edge_attr *= weight[:, None]
    assert_close(
        EdgeWeighted(model)(data.update({'edge_weight': weight})), model(scaled)
    )


def test_another_convention_takes_a_forward():
    model, (x, edge_index) = (
        gnn.GINEConv(nn.Linear(IN, OUT), edge_dim=EDGE).double(),
        graph(),
    )
    data = Data(x, edge_index, bonds=torch.rand(edge_index.size(1), EDGE).double())
    data.edge_weight = (keep := torch.rand(data.num_edges) < 0.5).double()
    weighted = EdgeWeighted(model, lambda model, d: model(d.x, d.edge_index, d.bonds))
    assert_close(weighted(data), model(x, edge_index[:, keep], data.bonds[keep]))


@pytest.mark.parametrize('name', ['GCN', 'GAT', 'GIN', 'GraphSAGE', 'TransformerConv'])
def test_input_forms(name):
    weighted, x = EdgeWeighted(MODELS[name]()), (torch.rand(30, IN) < 0.1).long()
    edge_index = (torch.rand(30, 30) < 0.2).nonzero().t()
    weight = torch.rand(edge_index.size(1))
    expected = weighted(x.float(), edge_index, weight)
    assert_close(weighted(x, edge_index.int(), weight[:, None].double()), expected)
    assert_close(
        weighted(x.to_sparse(), EdgeIndex(edge_index.contiguous()), weight), expected
    )
    assert_close(
        weighted(x, to_torch_csr_tensor(edge_index.flip(0), weight, 30)), expected
    )
    assert_close(pickle.loads(pickle.dumps(weighted))(x, edge_index, weight), expected)
    assert weighted(x, edge_index[:, :0], weight[:0]).isfinite().all()
    with torch.inference_mode():
        assert_close(EdgeWeighted(weighted.model)(x, edge_index, weight), expected)
    with torch.autocast('cpu', torch.bfloat16):
        rough = EdgeWeighted(weighted.model)(x, edge_index, weight.requires_grad_())
    assert_close(rough.float(), expected, atol=0.05, rtol=0.05)
    assert torch.autograd.grad(rough.sum(), weight)[0].any()
    compiled = torch.compile(weighted, backend='aot_eager')
    assert_close(compiled(x, edge_index, weight), expected)


@pytest.mark.parametrize('layout', [torch.sparse_coo, torch.sparse_csr])
def test_the_values_of_an_adj_t_get_their_gradient(layout):
    weighted, x = EdgeWeighted(MODELS['GAT']()), torch.randn(9, IN)
    edge_index = (torch.rand(9, 9) < 0.4).nonzero().t()
    weight = torch.rand(edge_index.size(1), requires_grad=True)
    adj_t = torch.sparse_coo_tensor(
        edge_index.flip(0), weight, (9, 9), check_invariants=True
    )
    adj_t = adj_t.coalesce().to_sparse_csr() if layout == torch.sparse_csr else adj_t
    outs = weighted(x, adj_t), weighted(x, edge_index, weight)
    assert_close(*(torch.autograd.grad(out.square().sum(), weight) for out in outs))


@pytest.mark.parametrize('value', [-0.1, torch.nan, torch.inf])
def test_weights_that_are_no_strengths_are_rejected(value):
    x, edge_index = graph()
    with pytest.raises(ValueError, match='negative, NaN or infinite'):
        EdgeWeighted(MODELS['GCN']())(
            x, edge_index, torch.full(edge_index.shape[1:], value)
        )


@pytest.mark.parametrize('name', ['GCN: checkpointed', 'GAT: reentrant checkpoint'])
def test_checkpointing_changes_no_gradient(name):
    model, data = MODELS[name]().double(), Data(*graph())
    plain = copy.copy(model)
    plain.call = lambda conv, h, d: conv(h, d.edge_index)
    logit = torch.randn(data.num_edges, requires_grad=True)

    def gradients(model):
        out = EdgeWeighted(model)(data.x, data.edge_index, logit.sigmoid())
        return torch.autograd.grad(out.square().sum(), [logit, *model.parameters()])

    assert_close(gradients(model), gradients(plain))


def test_returned_attention_is_the_weighted_one_and_stays_on_the_model():
    model, (x, edge_index) = (
        MODELS['Your own module: returns a tuple']().double(),
        graph(),
    )
    EdgeWeighted(model)(x, edge_index, torch.rand(edge_index.size(1)))
    targets = torch.cat([edge_index[1, 2:], torch.arange(10)])
    assert_close(scatter(model.alpha, targets), torch.ones(10, 1).double())


def test_threads_do_not_disturb_each_other():
    weighted = EdgeWeighted(MODELS['GAT']().double())
    calls = [(*(g := graph()), torch.rand(g[1].size(1))) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda call: weighted(*call), calls * 25))
    assert_close(outs, [weighted(*call) for call in calls] * 25)


class Derives(Two):
    def __init__(self, derive):
        super().__init__(OwnConv)
        self.derive = derive

    def forward(self, x, edge_index):
        return super().forward(x, self.derive(edge_index))


@pytest.mark.parametrize(
    'derive',
    [
        lambda e: add_self_loops(e, num_nodes=10)[0],
        lambda e: e.flip(0),
        lambda e: e[:, e[0].argsort(stable=True)],
    ],
)
def test_weights_follow_edges_that_the_model_rearranges(derive):
    model, (x, edge_index) = Derives(derive).double(), graph()
    keep = torch.rand(edge_index.size(1)) < 0.5
    out = EdgeWeighted(model)(x, edge_index, keep.double())
    assert_close(out, model(x, edge_index[:, keep]))


def test_no_graph_outlives_its_forward_pass():
    x, edge_index = graph()
    model, weight = (
        EdgeWeighted(MODELS['GCN']().double()),
        x.new_ones(edge_index.size(1)),
    )
    model(x, edge_index, weight)
    edge_index, weight = weakref.ref(edge_index), weakref.ref(weight)
    assert edge_index() is None and weight() is None


class CountsDegrees(OwnConv):
    def forward(self, x, edge_index):
        count = edge_index[1].bincount(minlength=len(x))
        return super().forward(x, edge_index) / (1 + count)[:, None]


class NoGraph(nn.Linear):
    def forward(self, x, edge_index):
        return super().forward(x)


@pytest.mark.parametrize(
    ('make', 'message'),
    [
        (two(CountsDegrees), "'first' \\(CountsDegrees\\).*soundly.*edge_weight"),
        (lambda: gnn.PointNetConv(), r"requires the argument 'pos'"),
        (
            two(gnn.SAGEConv, aggr='median'),
            r"'first' \(SAGEConv\) uses Median.*aggr='sum'",
        ),
        (lambda: NoGraph(IN, OUT), r'NoGraph\) ignores the graph'),
        (lambda: gnn.MLP([IN, HIDDEN, OUT], norm=None), r'MLP\) ignores the graph'),
        (lambda: nn.Sequential(nn.Linear(IN, OUT)), r'Sequential\) ignores the graph'),
        (lambda: torch.jit.script(gnn.GCNConv(IN, OUT)), 'is scripted'),
    ],
)
def test_unsupported_models_raise_named_errors(make, message):
    x, edge_index = graph()
    with pytest.raises(UnsupportedModelError, match=message):
        EdgeWeighted(make().double())(x, edge_index)


def test_recurring_features_go_sparse_and_are_never_stale(data, monkeypatch):
    x = torch.rand(data.num_nodes, 300) * (torch.rand(data.num_nodes, 300) < 0.05)
    model = gnn.GAT(300, 8, 2, 3)
    weighted, product, widths = EdgeWeighted(model), SparseMatrix.__matmul__, []

    def watched(matrix, dense):
        widths.append(matrix.shape[1])
        return product(matrix, dense)

    monkeypatch.setattr(SparseMatrix, '__matmul__', watched)
    for call in range(6):
        widths.clear()
        if call == 3:
            x.data[0] += 1  # This leaves no trace but the values.
        with torch.inference_mode(call == 2):
            out = weighted(x, data.edge_index)
        assert (300 in widths) == (call in (1, 4, 5))
        torch.testing.assert_close(out, model(x, data.edge_index))


@pytest.mark.parametrize('nodes', [11, 18, 30])
@pytest.mark.parametrize('edges', [11, 18, 30])
def test_sizes_that_are_those_of_the_probes_graph(nodes, edges):
    x, edge_index = torch.randn(nodes, 4), torch.randint(nodes, (2, edges))
    model, edge_attr = gnn.GAT(4, 4, 1, edge_dim=2), torch.randn(edges, 2)
    torch.testing.assert_close(
        EdgeWeighted(model)(x, edge_index, edge_attr=edge_attr),
        model(x, edge_index, edge_attr=edge_attr),
    )


def test_a_hook_on_the_attention_is_obeyed():
    x, edge_index = graph()
    layer = gnn.GATConv(IN, OUT, heads=2).double()
    without = layer(x, edge_index)
    layer.register_edge_update_forward_hook(lambda layer, args, alpha: 2 * alpha)
    assert_close(EdgeWeighted(layer)(x, edge_index), 2 * without)

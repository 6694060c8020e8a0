"""Models that use recent features of Python, torch and PyG."""

import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import build_quick_trainer, replace_attributes
from models import IN, OUT
from task_models import Typed
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as gnn

from torch_geometric_g2g import EdgeWeighted, G2GTransform, UnsupportedModelError
from torch_geometric_g2g.datasets import noisy_relations
from torch_geometric_g2g.learners.unroll import twice_differentiable


class TwoLayers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.second = gnn.SAGEConv(-1, 8), gnn.SAGEConv(8, 4)
        self.dropout = dropout

    def forward(self, x, edge_index):
        return self.second(self.dropout(self.first(x, edge_index)), edge_index)


@pytest.mark.skipif(sys.version_info < (3, 14), reason='needs PEP 649')
def test_deferred_annotations_are_not_evaluated(data):
    class Annotated(gnn.GCN):
        def forward(self, x: Missing, edge_index: Missing):  # noqa: F821
            return super().forward(x, edge_index)

    model = Annotated(IN, 8, 2, OUT)
    assert_close(EdgeWeighted(model)(data), model(data.x, data.edge_index))


def test_disabling_cudnn_preserves_the_precision_settings(monkeypatch):
    monkeypatch.setattr(torch.backends, 'fp32_precision', 'ieee')
    with twice_differentiable(torch.device('cuda')):
        assert not torch.backends.cudnn.enabled
        assert torch.backends.cuda.matmul.fp32_precision == 'ieee'
    assert torch.backends.cudnn.enabled


def test_an_unused_lazy_parameter_stays_uninitialized(data, tmp_path):
    trainer = build_quick_trainer(gnn.TransformerConv(-1, OUT, root_weight=False))
    first, second = (trainer.fit(data, checkpoint=tmp_path / 'run.pt') for _ in 'ab')
    assert first.learned.out.equal(second.learned.out)
    assert_close(trainer.predict(data), first.learned.out)
    assert nn.parameter.is_lazy(trainer.inner.lin_skip.weight)


@pytest.mark.parametrize('kind', [gnn.GCN, gnn.GAT, gnn.GraphSAGE, gnn.GIN])
def test_trim_to_layer_obeys_the_weights(kind):
    x, edge_index = torch.randn(5, 8), torch.tensor([[1, 2, 3, 4], [0, 0, 1, 2]])
    model, weight = kind(8, 16, 2, 3).eval(), torch.tensor([1.0, 0, 1, 1])

    def get_counts(edge_counts):
        return dict(
            num_sampled_nodes_per_hop=[1, 2, 2], num_sampled_edges_per_hop=edge_counts
        )

    assert_close(
        EdgeWeighted(model)(x, edge_index, weight, **get_counts([2, 2])),
        model(x, edge_index[:, weight > 0], **get_counts([1, 2])),
    )


@pytest.mark.parametrize(
    ('name', 'act', 'loss'),
    [('inner', 'hardsigmoid', None), ('loss', 'relu', F.multi_margin_loss)],
)
def test_a_missing_second_derivative_names_hypergradient(data, name, act, loss):
    model = gnn.GCN(IN, 8, 2, OUT, act=act)
    with pytest.raises(ValueError, match=f"'{name}'.*hypergradient='direct'"):
        build_quick_trainer(model, loss=loss).fit(data)
    assert (
        build_quick_trainer(model, loss=loss, hypergradient='direct')
        .fit(data)
        .uses_learned
    )


def test_the_advice_for_unsupported_heterogeneous_models_works():
    data = noisy_relations(120)
    metadata = data.metadata()
    for model, message in [
        (gnn.to_hetero(TwoLayers(F.dropout), metadata), 'torch.nn.Dropout'),
        (gnn.to_hetero_with_bases(TwoLayers(nn.Tanh()), metadata, 2), 'RGCNConv'),
    ]:
        with pytest.raises(UnsupportedModelError, match=message):
            build_quick_trainer(Typed(model)).fit(data)
    model = gnn.to_hetero(TwoLayers(nn.Dropout()), metadata)
    assert build_quick_trainer(Typed(model)).fit(data).uses_learned
    for node_type in ('author', 'tag'):
        data[node_type].x = torch.zeros(data[node_type].num_nodes, 16)
    model = gnn.RGCNConv(16, 4, 4, num_bases=2)
    assert build_quick_trainer(model).fit(data.to_homogeneous()).uses_learned


@pytest.mark.filterwarnings('ignore:Sparse')
def test_a_block_sparse_adjacency_is_rejected(data):
    adj_t = torch.eye(data.num_nodes).roll(1, 0).to_sparse_bsr((2, 2))
    with pytest.raises(ValueError, match=r"'adj_t' has the layout torch\.sparse_bsr"):
        G2GTransform.pretrained()(
            replace_attributes(data, edge_index=None, adj_t=adj_t)
        )


def test_a_model_whose_messages_have_decayed_is_accepted(data):
    model = gnn.GraphSAGE(IN, 8, 2, OUT)
    for conv in model.convs:
        conv.lin_l.weight.data.zero_()
    assert_close(EdgeWeighted(model)(data), model(data.x, data.edge_index))

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import build_quick_trainer
from task_models import split_links
from torch.testing import assert_close
from torch_geometric.nn import VGAE, GCNConv


def compute_l2(model):
    return 0.1 * sum(p.square().sum() for p in model.parameters())


def test_the_control_trains_like_a_plain_loop_with_the_regularizer(data):
    trainer = build_quick_trainer('GCN', regularizer=compute_l2, epochs=1)
    model = copy.deepcopy(trainer.inner)
    result = trainer.fit(data)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    out = model(data.x, data.edge_index)[data.train_mask]
    (F.cross_entropy(out, data.y[data.train_mask]) + compute_l2(model)).backward()
    optimizer.step()
    assert_close(result.given.state, dict(model.state_dict()))
    assert (
        result.history[-1] != build_quick_trainer('GCN', epochs=1).fit(data).history[-1]
    )


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = GCNConv(6, 4), GCNConv(6, 4)

    def forward(self, x, edge_index):
        return self.mean(x, edge_index), self.log_std(x, edge_index)


def test_the_regularizer_reads_what_forward_stored(data):
    def get_embedding_norm(strength):
        torch.manual_seed(0)
        result = build_quick_trainer(
            VGAE(Encoder()),
            forward=lambda model, data: model.encode(data.x, data.edge_index),
            regularizer=lambda model: strength * model.kl_loss(),
            epochs=60,
            metric=lambda out, y: -out.square().mean(),
        ).fit(split_links(data)[0])
        return result.given.out.abs().mean()

    assert get_embedding_norm(100) < 0.5 * get_embedding_norm(0)


def test_a_term_that_reads_the_original_model_is_rejected(data):
    model = build_quick_trainer('GCN').inner
    for options in (
        dict(loss=lambda out, y: F.cross_entropy(out, y) + compute_l2(model)),
        dict(regularizer=lambda _: compute_l2(model)),
    ):
        with pytest.raises(ValueError, match=r"reads the parameters.*'regularizer'"):
            build_quick_trainer(model, callback=pytest.fail, **options).fit(data)

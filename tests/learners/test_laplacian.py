from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner
from torch_geometric_g2g.datasets import noisy_communities


def solve_dense(targets, edge_index, weight, nodes, lam, ridge, normalize):
    """Equation 5 as its docstring states it, minimised by one Newton step."""
    size, (i, j) = len(targets), edge_index
    centred = targets[nodes] - targets[nodes].mean(0)
    degree = (
        weight.new_zeros(size).index_add(0, i, weight / 2).index_add(0, j, weight / 2)
    )
    root = degree.clamp_min(1e-30).sqrt() if normalize else torch.ones_like(degree)
    gap = (F.one_hot(i, size) - F.one_hot(j, size)) / root
    eye = torch.eye(size, dtype=torch.double)
    strength = lam / (size if normalize else len(weight))
    hessian = eye[nodes].t() @ eye[nodes] / len(nodes) + strength * (
        gap.t() @ (weight[:, None] * gap) + 2 * ridge * eye
    )
    return torch.linalg.solve(hessian, eye[nodes].t() @ centred / len(nodes))


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_solution_and_implicit_gradient_match_a_dense_solve(seed, normalize, classes):
    torch.manual_seed(seed)
    edge_index, nodes = (
        torch.randint(10, (2, 25)),
        torch.arange(4),
    )  # Two nodes are isolated.
    weight = (torch.rand(25, dtype=torch.double) + 0.1).requires_grad_()
    y = torch.arange(12) % 3 if classes else torch.randn(12, 3, dtype=torch.double)
    targets = F.one_hot(y).double() if classes else y
    out = LaplacianRegInner(0.7, ridge=0.1, normalize=normalize)(
        y, edge_index, nodes, weight
    )
    expected = solve_dense(targets, edge_index, weight, nodes, 0.7, 0.1, normalize)
    expected = expected if classes else expected + y[nodes].mean(0)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(v.sin().sum(), weight) for v in (out, expected)))


def test_unrolled_adam_converges_to_the_exact_solution(data):
    exact = fit_quick_trainer(data)
    iterative = BilevelTrainer(
        exact.transform,
        exact.inner,
        hypergradient='unroll',
        inner_steps=600,
        inner_optimizer=partial(torch.optim.Adam, lr=0.02),
    )
    assert_close(iterative.predict(data), exact.predict(data), atol=5e-3, rtol=0)


def test_a_component_without_labels_gets_the_commonest_class():
    edge_index = torch.tensor([[0, 1, 3, 4], [1, 0, 4, 3]])
    out = LaplacianRegInner()(
        torch.tensor([1, 2, 2, -1, -1]), edge_index, torch.arange(3)
    )
    assert out.argmax(1).tolist()[2:] == [2, 2, 2]


def test_predict_spreads_the_labels_of_the_fit():
    whole = build_graph(150)
    data = whole.subgraph(torch.arange(120))
    trainer = build_quick_trainer()
    result = trainer.fit(data)
    assert_close(trainer.predict(replace_attributes(data, y=None)), result.learned.out)

    loaded = BilevelTrainer(G2GTransform(), LaplacianRegInner())
    loaded.transform.load_state_dict(trainer.transform.state_dict())
    loaded.inner.load_state_dict(trainer.inner.state_dict())
    new = loaded.predict(replace_attributes(whole, y=None))[120:]
    assert (new.argmax(1) == whole.y[120:]).float().mean() > 0.6


def test_another_graph_needs_a_mask(data):
    trainer, other = fit_quick_trainer(data), build_graph(seed=1)
    with pytest.raises(ValueError, match=r"not the graph.*'mask'"):
        trainer.predict(other)
    hidden = replace_attributes(other, y=other.y.masked_fill(~other.train_mask, 7))
    out = trainer.predict(hidden, other.train_mask)
    assert out.equal(trainer.predict(other, other.train_mask))
    assert (out.argmax(1) == other.y)[other.train_mask].float().mean() > 0.9


@pytest.mark.parametrize('shift', [0.0, -6.0])
def test_low_weight_weights_lose_no_node_after_a_fit_with_the_laplacian(
    shift, tmp_path
):
    data = noisy_communities(200, num_classes=2, separation=3.0)
    del data.edge_index
    g2g = G2GTransform()
    trainer = BilevelTrainer(
        g2g, LaplacianRegInner(), fallback=False, outer_steps=4, seed=0
    )
    trainer.fit(data)
    g2g.scorer.regressor.output.bias.data += shift
    g2g.save(tmp_path / 'g2g.pt')
    out = G2GTransform.load(tmp_path / 'g2g.pt')(data)
    assert out.edge_index.equal(g2g(data).edge_index)
    assert len(out.edge_index.unique()) == 200
    assert (trainer.predict(data).argmax(1) == data.y).float().mean() > 0.9


def test_validation_keeps_a_rare_class_from_being_overpredicted():
    """The labels are noise, so that the common class is always the best guess."""
    rows = torch.arange(900)
    y = torch.multinomial(torch.tensor([0.8, 0.1, 0.1]), 900, replacement=True)
    data = Data(torch.randn(900, 3), y=y, train_mask=rows < 500, val_mask=rows >= 500)
    trainer = build_quick_trainer(outer_steps=0)
    result = trainer.fit(data)
    assert min(result.learned.metric, result.given.metric) > 0.7
    restored = LaplacianRegInner()
    restored.load_state_dict(trainer.inner.state_dict())
    assert_close(
        BilevelTrainer(trainer.transform, restored).predict(data),
        result.learned.out,
        atol=1e-4,
        rtol=1e-4,
    )
    graph = trainer.transform(data)
    centered = restored(y, graph.edge_index, data.train_mask, graph.edge_weight)
    assert (centered.argmax(1) == y)[500:].float().mean() < 0.6

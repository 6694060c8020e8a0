import copy
import logging
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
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
from models import IN, MODELS, OUT, add_required_attributes, bare, logits
from torch.testing import assert_close
from torch_geometric.nn import GCN

from torch_geometric_g2g import (
    BilevelTrainer,
    EdgeWeighted,
    G2GTransform,
    LaplacianRegInner,
)
from torch_geometric_g2g.bilevel.variants import Variant
from torch_geometric_g2g.fit import pipeline, selection
from torch_geometric_g2g.learners.model import ModelLearner
from torch_geometric_g2g.learners.unroll import Unrolled
from torch_geometric_g2g.parts import PairScorer
from torch_geometric_g2g.utils.module_state import rename_state_keys

both_inners = pytest.mark.parametrize('inner', ['laplacian', 'GCN: dropout'])


@pytest.mark.parametrize(
    ('inner', 'options'),
    [
        (LaplacianRegInner, {}),
        (partial(GCN, IN, 16, 2, OUT), {}),
        (partial(GCN, IN, 16, 2, OUT), dict(warmup_steps=0)),
    ],
)
def test_beats_the_control_and_lowers_bad_edges(inner, options):
    data = build_graph(400, noise=0.9)
    trainer = BilevelTrainer(G2GTransform(), inner(), seed=0, **options)
    result = trainer.fit(data)
    learned, given = (
        (out.argmax(1) == data.y)[data.test_mask].float().mean()
        for out in (trainer.predict(data), result.given.out)
    )
    assert result.uses_learned and learned > given + 0.15
    (i, j), weight, observed, _ = trainer.transform.scored_pairs(data)
    good = data.y[i] == data.y[j]
    assert weight[observed & ~good].mean() < 0.5 * weight[observed & good].mean()


@pytest.mark.parametrize('name', MODELS)
@settings(max_examples=1)
@given(st.integers(1, 10**6))
def test_the_control_is_the_unwrapped_model_and_predict_the_weighted_one(name, seed):
    """With weights, attributes, self-loops, repeated and directed edges, in a batch."""
    torch.manual_seed(seed + len(name))
    data = build_graph(60)
    data.batch, data.edge_index = torch.arange(60) // 30, torch.randint(30, (2, 200))
    data.edge_index[:, 100:] += 30
    data = add_required_attributes(name, data)
    data.edge_weight = torch.rand(200).div(0.3).exp() * (torch.rand(200) < 0.95)
    before, trainer = data.clone(), build_quick_trainer(name, outer_steps=2, epochs=3)
    result, out = trainer.fit(data), trainer.transform(data)
    assert_close(data.to_dict(), before.to_dict(), rtol=0, atol=0)
    assert not trainer.inner.training and not trainer.transform.training

    with torch.no_grad():
        expected = logits(EdgeWeighted(trainer.inner)(out))
    assert trainer.predict(data).equal(expected) and trainer.predict(out).equal(
        expected
    )
    assert_close(result.learned.out, expected, atol=1e-4, rtol=1e-4)
    trainer.inner.load_state_dict(rename_state_keys(trainer.inner, result.given.state))
    assert_close(result.given.out, bare(trainer.inner, data), atol=1e-4, rtol=1e-4)


@both_inners
@pytest.mark.parametrize('junk', [-1, 0, 99])
def test_labels_outside_the_masks_change_nothing(data, inner, junk):
    a = fit_quick_trainer(data, inner)
    b = fit_quick_trainer(
        replace_attributes(data, y=data.y.masked_fill(data.test_mask, junk)), inner
    )
    assert_same_state(a.transform, b.transform)
    assert a.predict(data).equal(b.predict(data))


@both_inners
def test_validation_labels_only_select(data, inner):
    inner_mask, outer_mask, val_mask = torch.arange(90).split(30)
    fit = partial(
        BilevelTrainer.fit,
        inner_mask=inner_mask,
        outer_mask=outer_mask,
        val_mask=val_mask,
    )
    y = data.y.index_copy(0, val_mask, data.y[val_mask].roll(1))
    a, b = (
        fit(build_quick_trainer(inner, warmup_steps=0), graph)
        for graph in (data, replace_attributes(data, y=y))
    )
    assert [s.outer_loss for s in a.history] == [s.outer_loss for s in b.history]
    assert a.history[0].val_loss != b.history[0].val_loss


def test_no_model_or_predictor_sees_its_outer_labels(data, monkeypatch):
    seen, solve, supervise = [], ModelLearner.solve, PairScorer.fit_predictors

    def spy_on_predictors(self, candidates, labels, validation=None):
        seen.append(set(labels[0].tolist()))
        supervise(self, candidates, labels, validation)

    def spy(self, objective, inner, state):
        known = {*inner.index.tolist(), *seen[-1], *(state or {}).pop('known', ())}
        predict, state = solve(self, objective, inner, state)

        def checked(query):
            checks.append(known.isdisjoint(query.index.tolist()))
            return predict(query)

        return checked, {**state, 'known': known}

    checks = []
    monkeypatch.setattr(ModelLearner, 'solve', spy)
    monkeypatch.setattr(PairScorer, 'fit_predictors', spy_on_predictors)
    fit_quick_trainer(data, 'GCN', outer_steps=12, warmup_steps=0)
    assert len(checks) >= 24 and all(checks)


@both_inners
def test_the_seed_fixes_the_run_and_the_data_is_untouched(data, inner):
    data.edge_weight = torch.rand(data.num_edges) + 2
    before, a, b = data.clone(), build_quick_trainer(inner), build_quick_trainer(inner)
    b.transform = fit_quick_trainer(
        build_graph(seed=3)
    ).transform  # A fit starts afresh.
    a.fit(data)
    torch.manual_seed(123)
    b.fit(data)
    assert_same_state(a.transform, b.transform)
    assert_same_state(a.inner, b.inner)
    assert (
        not fit_quick_trainer(data, inner, seed=1).predict(data).equal(a.predict(data))
    )
    assert_close(data.to_dict(), before.to_dict(), rtol=0, atol=0)


def test_default_label_sets(data):
    result = build_quick_trainer().fit(data)
    assert result.val_mask.equal(data.val_mask)
    assert (result.inner_mask ^ result.outer_mask).equal(data.train_mask)
    counts = [data.y[mask].bincount() for mask in (result.outer_mask, data.train_mask)]
    assert (counts[0] - counts[1] / 4).abs().max() < 1

    result = build_quick_trainer().fit(replace_attributes(data, val_mask=None))
    masks = torch.stack([result.inner_mask, result.outer_mask, result.val_mask])
    assert masks.sum(0).equal(data.train_mask.long()) and masks.any(1).all()


@pytest.mark.parametrize('reshuffle', [True, False])
def test_the_control_is_plain_training_on_the_given_graph(data, reshuffle):
    trainer = build_quick_trainer('GCN', epochs=5, reshuffle=reshuffle)
    model = copy.deepcopy(trainer.inner)
    result = trainer.fit(data)
    mask = result.inner_mask | result.outer_mask if reshuffle else result.inner_mask
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(model(data.x, data.edge_index)[mask], data.y[mask]).backward()
        optimizer.step()
    assert_close(result.given.out, model(data.x, data.edge_index))


@both_inners
def test_a_graph_that_is_no_better_is_not_used(inner):
    data = build_graph(noise=0, separation=0.01)
    ruined = G2GTransform(top_k=1, retain='node', pair_features=False)
    trainer = build_quick_trainer(
        inner, ruined, fallback=True, epochs=60, outer_steps=1
    )
    result = trainer.fit(data)
    assert not result.uses_learned and 'keeps the given graph' in str(result)
    assert (result.num_kept, result.num_dropped, result.num_added) == (
        data.num_edges,
        0,
        0,
    )
    assert_same_graph(copy.deepcopy(trainer.transform)(data), G2GTransform()(data))
    assert_close(trainer.predict(data), result.given.out)


def test_weights_decay_where_every_edge_misleads():
    data = build_graph(300, noise=1, separation=3)
    result = build_quick_trainer(
        'GCN', G2GTransform(num_neighbors=0), outer_steps=20, epochs=60
    ).fit(data)
    assert result.strength < 0.3 and result.learned.metric > 0.9 > result.given.metric


@pytest.mark.parametrize('smaller_wins', [False, True])
def test_validation_selects_the_variant(data, monkeypatch, smaller_wins):
    train = selection.train_final_model

    def train_with_fixed_criterion(*args):
        outcome = train(*args)
        weight = outcome.changes[None].mean_weight
        outcome.criterion = weight if smaller_wins else -weight
        return outcome

    monkeypatch.setattr(selection, 'train_final_model', train_with_fixed_criterion)
    variants = [Variant(), Variant(1 / 8)]
    monkeypatch.setattr(pipeline, 'propose_variants', lambda *_: variants)
    trainer = build_quick_trainer('GCN', fallback=True)
    trainer.fit(data)
    assert trainer.transform.model.strength == (1 / 8 if smaller_wins else 1)


@pytest.mark.parametrize(('gain', 'expected'), [(0.03, False), (0.09, True)])
def test_a_gain_within_the_noise_keeps_the_given_graph(
    data, monkeypatch, gain, expected
):
    train, criteria = selection.train_final_model, iter([1.0, 1 - gain])
    monkeypatch.setattr(
        selection,
        'train_final_model',
        lambda *args: replace(train(*args), criterion=next(criteria)),
    )
    monkeypatch.setattr(selection, 'compute_standard_error', lambda *args: 0.1)
    monkeypatch.setattr(pipeline, 'propose_variants', lambda *_: [Variant()])
    result = build_quick_trainer('GCN', fallback=True).fit(data)
    assert result.uses_learned == expected
    assert result.margin == pytest.approx(0.059, abs=1e-3)


def test_the_summary_states_criterion_control_and_edge_counts(data):
    trainer = build_quick_trainer(fallback=True)
    result = trainer.fit(data)
    assert f'loss {result.learned.loss:.4g} against {result.given.loss:.4g}' in str(
        result
    )
    after = trainer.transform(data).num_edges
    assert f'{data.num_edges:,} before, {after:,} after' in str(result)
    assert 'nearest-neighbour' not in str(result)
    assert 'nearest-neighbour' in str(
        trainer.fit(replace_attributes(data, edge_index=None))
    )


def test_without_outer_steps_the_scorer_keeps_its_prior(data):
    trainer = build_quick_trainer('GCN', outer_steps=0)
    result = trainer.fit(data)
    assert (
        result.history == []
        and not trainer.transform.scorer.regressor.output.weight.any()
    )
    assert_close(trainer.predict(data), result.learned.out)


def test_early_stopping_restores_the_best_state(data):
    worse = partial(torch.optim.Adam, lr=0.05, maximize=True)
    options = dict(outer_optimizer=worse, reshuffle=False)
    trainer = build_quick_trainer(outer_steps=50, patience=3, **options)
    result = trainer.fit(data)
    losses = [step.val_loss for step in result.history]
    assert result.best_step == losses.index(min(losses)) == len(losses) - 4
    shorter = fit_quick_trainer(data, outer_steps=result.best_step + 1, **options)
    assert_same_state(trainer.transform, shorter.transform)


@pytest.mark.parametrize(
    ('options', 'learners', 'unrolled'),
    [
        ({}, 'llllmm', 4),
        (dict(outer_steps=1), 'm', 2),
        (dict(warmup_steps=0, unroll_steps=3), 'mmmmmm', 18),
        (dict(warmup_steps=4, warm_start=False, inner_steps=5), 'llllmm', 4),
        (dict(hypergradient='direct'), 'llllmm', 0),
    ],
)
def test_stages_and_unrolled_steps(data, monkeypatch, options, learners, unrolled):
    calls, step = [], Unrolled.step
    monkeypatch.setattr(Unrolled, 'step', lambda *args: calls.append(1) or step(*args))
    history = build_quick_trainer('GCN', **options).fit(data).history
    assert ''.join(s.learner[0] for s in history) == learners and len(calls) == unrolled


def test_frozen_parameters_stay_frozen(data):
    trainer = build_quick_trainer('GCN')
    first, second = (conv.lin.weight for conv in trainer.inner.convs)
    before = first.requires_grad_(False).clone(), second.clone()
    trainer.fit(data)
    assert (
        first.equal(before[0])
        and not first.requires_grad
        and not second.equal(before[1])
    )


def test_penalty_and_loss(data):
    plain = fit_quick_trainer(data).transform(data).edge_weight.mean()
    options = dict(penalty=lambda edge_index, weight: 10 * weight.mean(), outer_steps=4)
    assert (
        fit_quick_trainer(data, **options).transform(data).edge_weight.mean()
        < 0.9 * plain
    )
    loss = partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 9]))
    result = build_quick_trainer('GCN', loss=loss).fit(data)
    out, y = result.learned.out[result.val_mask], data.y[result.val_mask]
    assert result.learned.loss == pytest.approx(float(loss(out, y)))


@pytest.mark.parametrize('laplacian', [True, False])
@pytest.mark.parametrize('task', ['regression', 'multi-target', 'multilabel'])
def test_regression_and_multilabel_fits(laplacian, task):
    data = build_graph(300, noise=1)
    data.y = {
        'regression': data.x[:, 0] + 3,
        'multi-target': data.x[:, :2],
        'multilabel': data.x[:, :3] > 0,
    }[task]
    width = data.y.numel() // 300
    inner = LaplacianRegInner() if laplacian else GCN(IN, 16, 2, width)
    trainer = build_quick_trainer(inner, outer_steps=24, epochs=80)
    result = trainer.fit(data)
    assert result.metric == ('micro F1' if task == 'multilabel' else 'R2')
    assert result.learned.loss < 0.8 * result.given.loss
    assert_close(trainer.predict(data), result.learned.out)
    assert result.learned.out.shape == (300, width)


def test_reports_through_callback_and_logging_alone(data, capfd, caplog):
    steps, trainer = [], build_quick_trainer()
    trainer.callback = steps.append
    with caplog.at_level(logging.INFO, 'torch_geometric_g2g'), torch.no_grad():
        result = trainer.fit(data)
    assert steps == result.history and str(result) in caplog.text
    assert capfd.readouterr() == ('', '')
    given, learned = (
        {*map(tuple, g.edge_index.t().tolist())}
        for g in (data, trainer.transform(data))
    )
    assert result.num_kept == len(given & learned)
    assert (result.num_dropped, result.num_added) == (
        len(given - learned),
        len(learned - given),
    )

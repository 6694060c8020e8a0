import copy
import gc
import pickle
import random
import subprocess
import sys
from functools import partial

import numpy as np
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
from torch_geometric.nn import GCN

from torch_geometric_g2g import BilevelTrainer, G2GTransform

SAMPLING = dict(num_samples=30, pair_features=False)


def build_interrupting_callback(number, error=KeyboardInterrupt):
    def callback(step):
        if step.step == number:
            raise error

    return callback


@pytest.mark.parametrize('error', [KeyboardInterrupt, OSError])
def test_an_interrupted_fit_leaves_the_best_transform(data, error):
    trainer = build_quick_trainer(
        'GCN', outer_steps=30, callback=build_interrupting_callback(7, error)
    )
    attributes = [set(vars(module)) for module in trainer.inner.modules()]
    with pytest.raises(error):
        trainer.fit(data)
    shorter = fit_quick_trainer(
        data, 'GCN', outer_steps=8, warmup_steps=8, fallback=True
    )
    assert_same_state(trainer.transform.scorer, shorter.transform.scorer)
    assert_same_state(trainer.inner, build_quick_trainer('GCN').inner)
    assert [set(vars(module)) for module in trainer.inner.modules()] == attributes


@pytest.mark.parametrize('step', [1, 3, 8, 11])
@pytest.mark.parametrize(
    ('config', 'max_nodes'), [({}, 500), (SAMPLING, 500), ({}, 60)]
)
def test_a_resumed_fit_ends_like_an_uninterrupted_one(
    data, tmp_path, step, config, max_nodes
):
    def make(**options):
        options.update(outer_steps=12, warmup_steps=4, max_nodes=max_nodes, seed=None)
        return build_quick_trainer('GCN: BatchNorm', G2GTransform(**config), **options)

    whole = make()
    expected = whole.fit(data)
    with pytest.raises(KeyboardInterrupt):
        make(callback=build_interrupting_callback(step)).fit(
            data, checkpoint=tmp_path / 'run.pt'
        )

    steps = []
    resumed = make(callback=steps.append)
    resumed.inner.reset_parameters()  # As in a new process, without a seed.
    result = resumed.fit(data, checkpoint=tmp_path / 'run.pt')
    assert result.history == expected.history and steps == result.history[step + 1 :]
    assert_same_state(resumed.transform, whole.transform)
    assert_same_state(resumed.inner, whole.inner)


def test_a_checkpoint_of_another_run_is_rejected(data, tmp_path):
    path = tmp_path / 'run.pt'
    build_quick_trainer().fit(data, checkpoint=path)
    saved = path.read_bytes()
    for trainer, graph in [
        (build_quick_trainer(seed=1), data),
        (build_quick_trainer('GCN'), data),
        (build_quick_trainer(), replace_attributes(data, x=data.x + 1)),
        (build_quick_trainer(), replace_attributes(data, y=data.y.roll(1))),
    ]:
        with pytest.raises(ValueError, match='other data, labels or settings'):
            trainer.fit(graph, checkpoint=path)
    assert path.read_bytes() == saved


@pytest.mark.parametrize(
    'corrupt', [lambda w: w.sum() * torch.nan, lambda w: (0 * w).sqrt().sum()]
)
def test_non_finite_steps_never_reach_the_weights(data, corrupt, caplog):
    calls = iter(range(99))
    trainer = fit_quick_trainer(
        data, penalty=lambda e, w: corrupt(w) if next(calls) % 2 else 0 * w.sum()
    )
    assert all(p.isfinite().all() for p in trainer.transform.parameters())
    assert (
        trainer.transform.scorer.regressor.output.weight.any()
        and caplog.text.count('Skipping') == 3
    )


def test_a_fit_without_a_finite_step_changes_nothing(data, g2g):
    before = copy.deepcopy(g2g)
    options = dict(loss=lambda out, y: out.sum() * torch.nan)
    with pytest.raises(FloatingPointError, match='No outer step'):
        build_quick_trainer('GCN', g2g, warmup_steps=0, **options).fit(data)
    assert_same_state(g2g, before)
    with pytest.raises(FloatingPointError, match='final model'):
        build_quick_trainer('GCN', **options).fit(data)


@pytest.mark.parametrize('config', [{}, SAMPLING])
def test_all_copies_give_the_same_output(data, tmp_path, config):
    trainer = fit_quick_trainer(data, 'GCN', G2GTransform(**config))
    g2g = trainer.transform
    g2g.save(tmp_path / 'g2g.pt')
    assert torch.load(tmp_path / 'g2g.pt', weights_only=True)['format'] == 5
    blank = G2GTransform(**config)
    blank.load_state_dict(g2g.state_dict())
    loaded = G2GTransform.load(tmp_path / 'g2g.pt')
    for duplicate in (
        loaded,
        blank,
        copy.deepcopy(g2g),
        pickle.loads(pickle.dumps(g2g)),
    ):
        assert_same_graph(duplicate(data), g2g(data))
        assert_same_graph(duplicate(g2g(data)), g2g(data))
        assert repr(duplicate) == repr(g2g)
    assert (
        BilevelTrainer(loaded, trainer.inner).predict(data).equal(trainer.predict(data))
    )


class RunsCode:
    def __reduce__(self):
        return pytest.fail, ('pickled code ran',)


def test_damaged_and_newer_files_are_rejected(g2g, tmp_path):
    path = tmp_path / 'g2g.pt'
    g2g.save(path)
    whole, saved = path.read_bytes(), torch.load(path)
    weight = g2g.scorer.regressor.hidden.weight.detach().numpy().tobytes()
    for content in (b'', b'text', whole[:900], whole.replace(weight, weight[::-1])):
        path.write_bytes(content)
        with pytest.raises(ValueError, match='damaged'):
            G2GTransform.load(path)
    for content, message in [
        (RunsCode(), 'damaged'),
        (g2g.state_dict(), 'not a saved G2GTransform'),
        ({**saved, 'format': 6}, 'format 6, newer'),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            G2GTransform.load(path)


def test_a_failed_save_keeps_the_old_file(g2g, tmp_path, monkeypatch):
    g2g.save(tmp_path / 'g2g.pt')
    before = (tmp_path / 'g2g.pt').read_bytes()

    def disk_full(content, file):
        file.write(b'half')
        raise OSError('disk full')

    monkeypatch.setattr(torch, 'save', disk_full)
    with pytest.raises(OSError, match='disk full'):
        g2g.save(tmp_path / 'g2g.pt')
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_memory_stays_flat_over_many_steps():
    counts = []

    def count(step):
        if step.step in (49, 299):
            tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
            counts.append(len(tensors))

    options = dict(outer_steps=300, warmup_steps=0, inner_steps=1, patience=None)
    trainer = build_quick_trainer('GCN', callback=count, **options)
    gc.collect()
    gc.disable()  # Tensors in reference cycles would pile up between collections.
    try:
        trainer.fit(build_graph(30))
    finally:
        gc.enable()
    assert counts[1] <= counts[0] + 20


def get_global_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_num_threads(),
        float(torch.tensor(1e-40) * 1),
    )


@pytest.mark.parametrize('inner', ['laplacian', 'Sequential', 'GCN: lazy sizes'])
def test_fit_changes_no_global_state(data, inner, tmp_path):
    trainer = build_quick_trainer(inner, seed=None)
    before = get_global_state()
    trainer.fit(data)
    trainer.predict(data)
    trainer.transform.save(tmp_path / 'g2g.pt')
    G2GTransform.load(tmp_path / 'g2g.pt')
    assert get_global_state() == before


def test_import_changes_no_global_state():
    script = """
import random, torch, torch_geometric, higher
def state():
    return (torch.get_rng_state().tolist(), random.getstate(), torch.get_num_threads(),
            float(torch.tensor(1e-40) * 1), dict(higher.optim._opt_mapping))
before = state()
import torch_geometric_g2g
assert state() == before
"""
    subprocess.run([sys.executable, '-c', script], check=True)


@pytest.mark.parametrize('change', [dict(dropout=0.5), dict(act='relu'), {}])
def test_a_checkpoint_of_another_model_is_rejected(data, tmp_path, change):
    def make(seed, **options):
        torch.manual_seed(seed)
        model = GCN(6, 8, 2, 3, **{'act': 'tanh', **options})
        model.convs[0].requires_grad_(False)
        return build_quick_trainer(
            model, inner_optimizer=partial(torch.optim.Adam, lr=np.float64(0.01))
        )

    for _ in range(2):
        make(0).fit(data, checkpoint=tmp_path / 'run.pt')
    with pytest.raises(ValueError, match='another model'):
        make(0 if change else 1, **change).fit(data, checkpoint=tmp_path / 'run.pt')


def test_saving_keeps_the_mode_of_a_file(g2g, tmp_path):
    g2g.save(path := tmp_path / 'g2g.pt')
    path.chmod(0o600)
    g2g.save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_resume_does_not_depend_on_the_order_of_sums(data, tmp_path, monkeypatch):
    """A GPU adds in no fixed order."""
    plain, data.edge_index = torch.Tensor.index_add, None
    build_quick_trainer().fit(data, checkpoint=tmp_path / 'run.pt')
    monkeypatch.setattr(
        torch.Tensor,
        'index_add',
        lambda *args: (
            (out := plain(*args)) + (out * 1e-6 if out.is_floating_point() else 0)
        ),
    )
    assert (
        len(
            build_quick_trainer(callback=pytest.fail)
            .fit(data, checkpoint=tmp_path / 'run.pt')
            .history
        )
        == 6
    )

"""What released versions stored. Never regenerate these fixtures."""

import copy
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_same_graph,
    build_graph,
    build_quick_trainer,
    replace_attributes,
)
from stored_cases import CASES, build_trainer
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GCN

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner

FIXTURES = Path(__file__).parents[1] / 'fixtures'
OLD = torch.load(FIXTURES / 'format1_states_output.pt')
DATA = Data(**OLD['input'])


def load_pickle(name):
    return pickle.loads((FIXTURES / f'format1_{name}.pickle').read_bytes())


def load_from_state_dict():
    g2g = G2GTransform()
    g2g.load_state_dict(torch.load(FIXTURES / 'format1_transform_state.pt'))
    return g2g


@pytest.mark.parametrize('name', ['default', 'paper'])
def test_format_1_opens_with_the_same_output(name):
    saved = torch.load(FIXTURES / f'format1_{name}_output.pt', weights_only=True)
    out = G2GTransform.load(FIXTURES / f'format1_{name}.pt')(Data(**saved['input']))
    assert_same_graph(out, Data(**saved['output']), 1e-5)


@pytest.mark.parametrize(
    'opened', [load_from_state_dict, lambda: load_pickle('transform')]
)
def test_format_1_states_and_pickles_survive_another_save(opened, tmp_path):
    first = opened()
    first.save(tmp_path / 'g2g.pt')
    blank = G2GTransform()
    blank.load_state_dict(first.state_dict())
    marked = torch.load(FIXTURES / 'format1_marked_data.pt', weights_only=False)
    for g2g in (
        first,
        G2GTransform.load(tmp_path / 'g2g.pt'),
        copy.deepcopy(first),
        blank,
    ):
        assert_same_graph(g2g(DATA), Data(**OLD['output']), 1e-5)
        assert_same_graph(
            g2g(Data(**OLD['weighted_input'])), Data(**OLD['weighted_output']), 1e-5
        )
        assert_same_graph(g2g(Data(DATA.x)), Data(**OLD['edgeless_output']), 1e-5)
        assert_same_graph(g2g(marked), marked)
        assert repr(g2g) == OLD['repr']
    first.top_k = 3
    with pytest.raises(ValueError, match='never learned twice'):
        first(marked)


def test_format_1_laplacian_predicts_as_before():
    laplacian = LaplacianRegInner()
    laplacian.load_state_dict(torch.load(FIXTURES / 'format1_laplacian_state.pt'))
    for trainer in (
        BilevelTrainer(load_from_state_dict(), laplacian),
        load_pickle('trainer'),
    ):
        assert_close(trainer.predict(DATA), OLD['predict'], atol=1e-4, rtol=1e-4)


def test_format_1_checkpoint_resumes_from_its_best_transform(tmp_path):
    path = shutil.copy(FIXTURES / 'format1_checkpoint.pt', tmp_path)
    with pytest.raises(ValueError, match='other data'):
        build_quick_trainer(GCN(6, 8, 2, 3), outer_steps=10).fit(
            replace_attributes(DATA, x=3 * DATA.x), checkpoint=path
        )
    steps, still = [], lambda params: torch.optim.SGD(params, lr=0)
    trainer = build_quick_trainer(
        GCN(6, 8, 2, 3), outer_steps=10, callback=steps.append, outer_optimizer=still
    )
    for _ in range(2):  # The second time, the file has today's format.
        assert len(trainer.fit(DATA, checkpoint=path).history) == 10
    assert [step.step for step in steps[:4]] == [6, 7, 8, 9]
    best = torch.load(FIXTURES / 'format1_checkpoint.pt')['content']['loop'][
        'progress'
    ]['best']
    assert trainer.transform.scorer.regressor.output.weight.equal(
        best['transform']['scorer.output.weight']
    )


@pytest.mark.parametrize(
    'name',
    [
        '2_default',
        '2_heterogeneous',
        '2_shared',
        '3_peers',
        '3_pretrained',
        '4_metric',
        '4_same_class',
        '4_clicks',
        '5_same_class',
        '5_clicks',
    ],
)
def test_later_formats_open_with_the_same_output(name):
    data, expected = torch.load(
        FIXTURES / f'format{name}_output.pt', weights_only=False
    )
    pickled = pickle.loads((FIXTURES / f'format{name}.pickle').read_bytes())
    for g2g in (G2GTransform.load(FIXTURES / f'format{name}.pt'), pickled):
        for a, b in zip(g2g(data).edge_stores, expected.edge_stores, strict=True):
            assert_same_graph(a, b, 1e-4)
        assert g2g(expected).num_edges == expected.num_edges


@pytest.mark.parametrize('number', [2, 3])
def test_later_checkpoints_resume(number, tmp_path):
    path, steps = shutil.copy(FIXTURES / f'format{number}_checkpoint.pt', tmp_path), []
    build_quick_trainer(GCN(6, 8, 2, 3), outer_steps=10, callback=steps.append).fit(
        DATA, checkpoint=path
    )
    assert steps[0].step == 9


def test_the_recipe_of_format_1_is_a_configuration_of_the_parts():
    """The outer losses of release 0.1.0, for the same data and seed."""
    from torch_geometric_g2g.parts import PairScorer, Similarities

    g2g = G2GTransform(scorer=PairScorer(Similarities()), retain='node')
    trainer = build_quick_trainer(transform=g2g, outer_steps=12)
    trainer._splits_validation = True
    history = trainer.fit(build_graph()).history
    expected = torch.load(FIXTURES / 'format1_history.pt')
    assert_close(
        torch.tensor([step[2:] for step in history]), expected, atol=1e-4, rtol=1e-4
    )


def test_format_2_finds_the_neighbors_that_it_found(tmp_path):
    saved = torch.load(FIXTURES / 'format2_pretrained_output.pt')
    data = Data(saved['x'].float())
    expected = Data(
        edge_index=saved['edge_index'].long(), edge_weight=saved['edge_weight']
    )
    first, blank = G2GTransform.load(FIXTURES / 'format2_pretrained.pt'), G2GTransform()
    first.save(tmp_path / 'g2g.pt')
    blank.load_state_dict(first.state_dict())
    for g2g in (first, G2GTransform.load(tmp_path / 'g2g.pt'), blank):
        assert_same_graph(g2g(data), expected, 1e-4)
        assert repr(g2g) == saved['repr']


VERSIONED_CASES = [*((3, case) for case in CASES), (4, 'node'), (5, 'node')]


def load_objects(version, case):
    path = FIXTURES / f'format{version}_{case}_objects.pickle'
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize(('version', 'case'), VERSIONED_CASES)
def test_objects_of_every_task_keep_their_outputs(version, case):
    stored = load_objects(version, case)
    data = stored['data'][0] if isinstance(stored['data'], list) else stored['data']
    trainer, expected = stored['trainer'], stored['output']
    from_state_dict = G2GTransform(shared=case == 'shared')
    from_state_dict.load_state_dict(stored['state'])
    from_file = G2GTransform.load(FIXTURES / f'format{version}_{case}.pt')
    for g2g in (trainer.transform, from_file, from_state_dict):
        assert repr(g2g) == stored['repr']
        for graph in (data, expected):
            stores = zip(g2g(graph).edge_stores, expected.edge_stores, strict=True)
            for a, b in stores:
                assert_same_graph(a, b, 1e-4)
    assert_close(trainer.predict(data), stored['prediction'], atol=1e-4, rtol=1e-4)
    assert f'{stored["result"].learned.metric:.4f}' in str(stored['result'])


@pytest.mark.parametrize(('version', 'case'), VERSIONED_CASES)
def test_checkpoints_finish_the_fit_that_wrote_them(version, case, tmp_path):
    stored, steps = load_objects(version, case), []
    path = shutil.copy(FIXTURES / f'format{version}_{case}_checkpoint.pt', tmp_path)
    for _ in range(2):  # The first fit rewrites the file in the current format.
        trainer = build_trainer(case, callback=steps.append)
        result = trainer.fit(stored['data'], checkpoint=path)
        assert steps[0].step == 4
        assert result.outer_mask.equal(stored['result'].outer_mask)
        assert_close(
            [step[2:] for step in result.history[:6]],
            [step[2:] for step in stored['result'].history[:6]],
            atol=1e-3,
            rtol=1e-3,
        )


def test_format_3_pickles_of_other_public_classes_work():
    stored = load_objects(3, 'node')
    data, expected = stored['data'], stored['prediction']
    assert_close(stored['weighted'](stored['output']), expected, atol=1e-5, rtol=1e-5)
    assert stored['audit'].suspicion.shape == stored['audit'].edge_index.shape[1:]
    assert stored['pairs'].kept.sum() * 2 == stored['output'].num_edges
    g2g = G2GTransform(scorer=stored['scorer'], candidates=stored['parts'][:2])
    assert build_quick_trainer(transform=g2g).fit(data).num_added > 0
    assert (stored['paper'].fit(data).outer_mask <= data.val_mask).all()
    assert stored['trainer'].fit(data).uses_learned


def test_format_4_index_connects_nodes_as_before():
    stored = load_objects(4, 'node')
    response = stored['index'].connect_nodes(stored['request'])
    assert_close(response, stored['response'], atol=1e-4, rtol=1e-4)


def test_a_checkpoint_of_format_4_keeps_its_default_number_of_steps(tmp_path):
    path = shutil.copy(FIXTURES / 'format4_default_checkpoint.pt', tmp_path)
    data = load_objects(4, 'node')['data']
    for _ in range(2):
        trainer = BilevelTrainer(G2GTransform(), LaplacianRegInner(), seed=0)
        assert len(trainer.fit(data, checkpoint=path).history) == 16
        assert trainer.transform.model.metadata.revision == 0


def test_format_5_laplacian_spreads_uncentered_labels():
    data, state, expected = torch.load(
        FIXTURES / 'format5_laplacian.pt', weights_only=False
    )
    laplacian = LaplacianRegInner()
    laplacian.load_state_dict(state)
    assert_close(
        BilevelTrainer(G2GTransform(), laplacian).predict(data),
        expected,
        atol=1e-4,
        rtol=1e-4,
    )

"""Tables without a graph, beside gradient boosting."""

from functools import partial

import numpy as np
import torch
from cases import set_split
from common import Record, Run, build_parser, measure, write_results
from nodes import make_model, score
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.preprocessing import scale
from torch_geometric.data import Data

NAMES = ('cpu_activity', 'grid', 'satimage', 'splice', 'wine')


def load_table(name: str, share: float, run: Run) -> Data:
    """``share`` of the rows train; 20% each select and test."""
    torch.manual_seed(run.seed)
    if run.tiny:
        x = torch.randn(200, 4).numpy()
        y = x[:, 0] > 0
    else:
        raw = np.load(run.root / 'Tables' / f'{name}.npz')
        x, y = raw['x'], raw['y']
    data = Data(torch.tensor(scale(x.astype(float))).float(), y=torch.tensor(y).long())
    test, val, rest = torch.randperm(len(y)).tensor_split(
        [len(y) // 5, 2 * len(y) // 5]
    )
    return set_split(data, rest[: round(share * len(y))], val, test)


def measure_row(name: str, share: float, model: str, run: Run) -> Record:
    data = load_table(name, share, run)
    trainer = run.trainer(make_model(model, data, run.seed))
    result = trainer.fit(data, inner_mask=data.train_mask, val_mask=data.val_mask)
    record = {
        'G2G': score(trainer.predict(data), data),
        'Control': score(result.given.out, data),
        'Learned metric': result.uses_learned_metric,
    }
    if model == 'Laplacian':
        trainer.outer_steps = 0
        record['No steps'] = score(trainer.fit(data).learned.out, data)
        train, test = (
            (data.x[mask], data.y[mask]) for mask in (data.train_mask, data.test_mask)
        )
        boosting = HistGradientBoostingClassifier(random_state=run.seed).fit(*train)
        record['Boosting'] = 100 * boosting.score(*test)
    return record


ROWS = {
    f'{name}, {model}{note}': partial(measure_row, name, share, model)
    for model, share, note in (
        ('Laplacian', 0.6, ''),
        ('Laplacian', 0.06, ', 6%'),
        ('GCN', 0.6, ''),
    )
    for name in NAMES
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    columns = ['G2G', 'Control', 'Gain', 'No steps', 'Boosting', 'Learned metric']
    write_results(args, 'tables', measure(args, ROWS), columns)

"""The file from which a killed fit resumes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..bilevel.distributed import ProcessGroup
from ..bilevel.progress import Progress
from ..serialization import files, migrations
from ..utils.digest import compute_digest

_KIND = 'checkpoint'


def describe_model(model: nn.Module) -> Any:
    """All of a model that training leaves as it is."""
    settings = [
        (
            name,
            type(module).__name__,
            sorted((k, v) for k, v in vars(module).items() if _is_setting(k, v)),
        )
        for name, module in model.named_modules()
    ]
    return settings, [
        p.float() if not p.requires_grad else p.shape
        for p in model.parameters()
        if not is_lazy(p)
    ]


def _is_setting(name: str, value: Any) -> bool:
    return (
        isinstance(value, (int, float, str)) and name != 'training' and name[0] != '_'
    )


class Checkpoint:
    """Only the first rank touches the file. Without a path, nothing is kept."""

    def __init__(
        self, path: files.PathLike | None, process_group: ProcessGroup
    ) -> None:
        self.process_group, self.path = process_group, process_group.broadcast(path)
        found = path is not None and process_group.rank == 0 and Path(path).exists()
        self.saved: dict[str, Any] = process_group.broadcast(
            files.read_file(path, _KIND) if path and found else {}
        )
        self.saved = migrations.migrate_checkpoint_header(self.saved)
        self._start: dict[str, Any] = {}

    def restore_or_broadcast(self, name: str, value: Any) -> Any:
        """Returns what the run began with: the saved value, or the first rank's."""
        self._start[name] = self.saved.get(name, self.process_group.broadcast(value))
        return self._start[name]

    def build_mismatch_error(self) -> ValueError:
        return ValueError(
            f"The checkpoint '{self.path}' is from a fit with other data, labels or "
            "settings, or another model. Repeat those, or give 'checkpoint' a new path"
        )

    def check(self, *identity: Any, name: str = 'identity') -> None:
        fingerprint = compute_digest(files.to_builtin_types(identity))
        if self.restore_or_broadcast(name, fingerprint) != fingerprint:
            raise self.build_mismatch_error()

    def write(self, progress: Progress, model: nn.Module, optimizer: Optimizer) -> None:
        if self.path is None:
            return
        states = {
            slot: state
            for part in self.process_group.gather(progress.states)
            for slot, state in part.items()
        }
        content = {
            **self._start,
            'progress': vars(replace(progress, states=states)),
            'g2g_model': model.state_dict(),
            'optimizer': optimizer.state_dict(),
        }
        if self.process_group.rank == 0:
            files.write_file(self.path, _KIND, content)

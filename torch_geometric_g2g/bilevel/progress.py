"""Where the outer loop stands: all that a checkpoint needs besides the modules."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ..utils.module_state import clone_state
from .result import Step


@dataclass(frozen=True)
class Progress:
    """``best`` is the model's state after ``best_step``. ``states`` holds what
    the inner learners returned, by fold and part.
    """

    history: tuple[tuple, ...] = ()
    stage: int = 0
    stage_start: int = 0
    best_loss: float = math.inf
    best_step: int = -1
    best: dict[str, Any] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)

    @property
    def step(self) -> int:
        """The number of the next step."""
        return len(self.history)

    @property
    def steps_in_stage(self) -> int:
        return self.step - self.stage_start

    @property
    def steps_since_best(self) -> int:
        return self.step - 1 - max(self.best_step, self.stage_start)

    def record_step(
        self, step: Step, states: dict[str, Any], model: nn.Module, window: int
    ) -> 'Progress':
        """Folds and mini-batches differ in difficulty, so a step is evaluated by the
        mean validation loss over the last ``window`` steps.
        """
        out = replace(self, history=(*self.history, tuple(step)), states=states)
        losses = [step[-1] for step in out.history[out.stage_start :][-window:]]
        mean = sum(losses) / len(losses)
        if mean < out.best_loss or (
            out.steps_in_stage <= window and math.isfinite(mean)
        ):
            return replace(
                out, best_loss=mean, best_step=step.step, best=clone_state(model)
            )
        return out

    def advance_stage(self) -> 'Progress':
        return replace(
            self,
            stage=self.stage + 1,
            stage_start=self.step,
            best_loss=math.inf,
            states={},
        )

    def select_parts(self, parts: range) -> 'Progress':
        """With the learners' states for one rank's parts of a step."""
        states = {
            slot: state
            for slot, state in self.states.items()
            if int(slot.split('/')[1]) in parts
        }
        return replace(self, states=states)

"""Measure how far rounding alone moves a model's outputs.

Two correct runtimes add in different orders and approximate `tanh` differently. So a copy of the
model gets a small random error after every node that rounds, and is run a few times. A model that
magnifies those errors, through a logarithm or a long recurrence, magnifies real ones as much.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from audionnx.graph.exact import as_reference
from audionnx.graph.signature import Arrays
from audionnx.runtimes.trials import Outcome, Player, Trial, attempt
from audionnx.verify.agreement import distances, same_layout
from audionnx.verify.disturb import with_rounding_errors
from audionnx.verify.reference import CAREFUL

logger = logging.getLogger(__name__)


def column(runs: Sequence[Arrays], output: str) -> list[Any]:
    """One output, call by call."""
    return [run.get(output, []) for run in runs]


class Rounding:
    """One model's rounding, measured in ONNX Runtime when it is first asked for."""

    def __init__(self, model: onnx.ModelProto, timeout: float) -> None:
        self._source, self._timeout = model, timeout
        self._plain: dict[Trial, Outcome] = {}
        self._draws: dict[Trial, list[Outcome]] = {}

    def spread(
        self,
        trial: Trial,
        output: str,
        count: int,
        calls: slice = slice(None),
        like: Sequence[Any] | None = None,
    ) -> np.ndarray | None:
        """The furthest that each value moved in `count` runs. None if it is not shaped `like`."""
        if trial not in self._plain:
            self._plain[trial] = attempt(self._model, trial, options=CAREFUL, timeout=self._timeout)
        plain = column(self._plain[trial].runs[calls], output)
        if self._plain[trial].failure or not self._player:
            return None
        draws = self._draws.setdefault(trial, [])
        while len(draws) < count:
            draws.append(self._player.play(trial))
        moved = [column(draw.runs[calls], output) for draw in draws]
        usable = [values for values in moved if same_layout(values, plain)]
        if not usable or not same_layout(plain, like or plain):
            return None
        return functools.reduce(np.maximum, (distances(plain, values) for values in usable))

    def moves_shapes(self, trial: Trial) -> bool:
        """Whether rounding was seen to change an output's shape, as a predicted duration can."""
        for draw in self._draws.get(trial, []):
            for plain, moved in zip(self._plain[trial].runs, draw.runs, strict=False):
                if not same_layout(list(plain.values()), list(moved.values())):
                    return True
        return False

    def close(self) -> None:
        if player := self.__dict__.get("_player"):
            player.close()

    @functools.cached_property
    def _model(self) -> onnx.ModelProto:
        return as_reference(self._source)

    @functools.cached_property
    def _player(self) -> Player | None:
        try:
            return Player(with_rounding_errors(self._model), options=CAREFUL, timeout=self._timeout)
        except Exception as error:
            logger.debug("The model's rounding cannot be measured: %r", error)
            return None

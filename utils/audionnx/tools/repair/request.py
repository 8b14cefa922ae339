"""What the user told `repair` about how the model is fed. All of it counts as fact."""

import logging
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike
from audionnx.core.find_state import checked_state
from audionnx.core.inputs import RATE, is_rate
from audionnx.core.signature import Arrays, input_specs
from audionnx.core.state import ManyFeeds
from audionnx.graph.facts import Shapes, fix_inputs

logger = logging.getLogger(__name__)

GIVE_FEEDS = "Save what your own program feeds it, and pass that as feeds= (--inputs)."
GIVE_CHUNK = "Pass chunk= and context= (--chunk, --context), as in its authors' own code."


@dataclass(frozen=True)
class Request:
    """The arguments of `repair`. `values` are checked arrays."""

    feeds: ManyFeeds | None
    shapes: Shapes
    values: Arrays
    state: Mapping[str, str] | None
    audio: PathLike | ArrayLike | None
    chunk: int | None
    context: int | None
    sample_rate: int | None

    def __post_init__(self) -> None:
        for name, least in (("chunk", 1), ("context", 0), ("sample_rate", 1)):
            value = getattr(self, name)
            is_whole = isinstance(value, numbers.Integral) and int(value) >= least
            if value is not None and not is_whole:
                raise InputError(f"{name} must be a whole number from {least} up, not {value!r}.")

    @property
    def is_about_audio(self) -> bool:
        return self.audio is not None or self.chunk is not None or self.context is not None

    @property
    def is_one_call(self) -> bool:
        return isinstance(self.feeds, Mapping | None)

    def calls(self) -> list[dict[str, Any]]:
        """The feeds as a list, with the values in each call. It is never empty."""
        calls: Any = [self.feeds or {}] if self.is_one_call else self.feeds
        if (
            not isinstance(calls, list)
            or not calls
            or not all(isinstance(c, Mapping) for c in calls)
        ):
            raise InputError(
                "feeds must be a dict of arrays by input name, or a list of such dicts.",
                advice="A recording goes in audio=, and numpy.load reads an .npz file.",
            )
        for call in calls:
            for name in call.keys() & self.values.keys():
                if not np.array_equal(np.ravel(call[name]), self.values[name].ravel()):
                    problem = f"The feeds and the values disagree on {name!r}. Give it once."
                    raise InputError(problem, name)
        return [{**call, **self.values} for call in calls]

    def fixed_in(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """The model with those shapes and values fixed that it has an input for."""
        specs = input_specs(model, optional=True)
        shapes = {name: shape for name, shape in self.shapes.items() if name in specs}
        values = {name: value for name, value in self.values.items() if name in specs}
        return fix_inputs(model, shapes, values) if shapes or values else model

    def state_of(self, model: onnx.ModelProto) -> dict[str, str]:
        try:
            state = checked_state(model, self.state)
        except InputError as error:
            if self.state is not None:
                raise
            if isinstance(self.feeds, Mapping) and not self.is_about_audio:
                logger.debug("One call can be checked without knowing the state: %s", error)
                return {}
            advice = "On the command line, that is --state INPUT=OUTPUT."
            raise InputError(str(error), error.name, advice=advice) from None
        if both := sorted(state.keys() & self.values.keys()):
            raise InputError(f"{both[0]!r} is state, so it cannot be given a fixed value.", both[0])
        return state

    def rate_of(self, model: onnx.ModelProto, call: Arrays) -> int | None:
        """The argument, an input that holds the sample rate, or the file's metadata."""
        fed = [int(array.item()) for name, array in call.items() if is_rate(name, array)]
        if self.sample_rate and fed and fed[0] != self.sample_rate:
            raise InputError(
                f"sample_rate is {self.sample_rate}, but the model is told {fed[0]}.",
                advice="Give its rate input the same number, in values= (--value).",
            )
        stated = [entry.value for entry in model.metadata_props if RATE.fullmatch(entry.key)]
        rates = [self.sample_rate, *fed, *(int(text) for text in stated if text.isdecimal())]
        return next(filter(None, rates), None)

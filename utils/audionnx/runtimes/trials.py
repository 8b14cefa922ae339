"""Play a series of calls through a model, with its state carried from each to the next."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import onnx

from audionnx.errors import InputError, RuntimeFailure
from audionnx.graph.load import ModelLike
from audionnx.graph.signature import Arrays, Feeds, input_specs, model_feeds
from audionnx.runtimes.child import TIMEOUT_SECONDS, ChildSession, Options
from audionnx.runtimes.messages import parse
from audionnx.runtimes.wiring import Wiring, next_state

ManyFeeds = Feeds | Sequence[Feeds]


@dataclass(frozen=True)
class Setup:
    """One way to run a model, for `compare` and `first_difference`.

    Args:
        runtime: A runtime's name, or a release such as `"onnxruntime==1.18.0"`.
        options: Its settings, such as `providers` or `threads`. `compare` defaults to one thread.
        label: What to call it in the results.
        model: Another version of the model to run instead, such as an int8 one.

    Example:
        >>> import audionnx as ax
        >>> print(ax.Setup("onnxruntime", {"threads": 2}))
        onnxruntime (threads=2)
    """

    runtime: str = "onnxruntime"
    options: Options = field(default_factory=dict)
    label: str | None = None
    model: ModelLike | None = None

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return self.label or (f"{self.runtime} ({settings})" if settings else self.runtime)


@dataclass(frozen=True, eq=False)
class Trial:
    """Calls to make in order. The first holds the starting value of each input in `state`."""

    label: str
    calls: Sequence[Arrays]
    state: Mapping[str, str] = field(default_factory=dict)
    detail: str = ""  # what sets it apart from others of its label

    @property
    def description(self) -> str:
        return self.detail or self.label

    def play(
        self, run: Callable[[Arrays], Arrays], model: onnx.ModelProto
    ) -> Iterator[tuple[Arrays, Arrays]]:
        """Each call's whole feeds and its outputs. What `model` does not take is left out."""
        taken = input_specs(model, optional=True)
        carried: Arrays = {}
        for call in self.calls:
            feeds = {name: value for name, value in (call | carried).items() if name in taken}
            outputs = run(feeds)
            carried = next_state(self.state, feeds, outputs)
            yield feeds, outputs

    def feeds_at(self, index: int, runs: Sequence[Arrays]) -> Arrays:
        """The whole feeds of one call, given the outputs of those before it."""
        feeds = self.calls[0]
        for call, outputs in zip(self.calls[1 : index + 1], runs, strict=False):
            feeds = call | next_state(self.state, feeds, outputs)
        return feeds

    def part(self, span: slice, runs: Sequence[Arrays]) -> "Trial":
        """Some of the calls, starting from the state that `runs` had reached."""
        return self.but([self.feeds_at(span.start, runs), *self.calls[span][1:]])

    def but(self, calls: Sequence[Arrays], label: str | None = None) -> "Trial":
        return dataclasses.replace(self, calls=calls, label=label or self.label)


@dataclass(frozen=True)
class Outcome:
    """The outputs of each call that finished, and the failure that ended the series."""

    runs: list[Arrays]
    failure: RuntimeFailure | None = None

    @property
    def loaded(self) -> bool:
        return not self.failure or self.failure.stage == "run"


def as_trial(
    model: onnx.ModelProto,
    feeds: ManyFeeds,
    state: Mapping[str, str] | None = None,
    constants: Feeds | None = None,
) -> Trial:
    """Check a user's feeds: one dict, or a list of them.

    Dicts that each hold every input are separate calls. Those that leave the state out are the
    chunks of a stream.
    """
    if isinstance(feeds, Mapping):
        return Trial("your feeds", [model_feeds(model, {**(constants or {}), **feeds})])
    if isinstance(feeds, str | bytes) or not hasattr(feeds, "__iter__"):
        raise InputError(
            f"Feeds must be a dict by input name, or a list of them: {[*input_specs(model)]}."
        )
    chunks = list(feeds)
    if not chunks:
        raise InputError("The stream has no chunks. Pass a dict of feeds, or a list of them.")
    needed = input_specs(model).keys() - set(constants or {})
    if not state and all(isinstance(c, Mapping) and needed <= c.keys() for c in chunks):
        state = {}
    wiring = Wiring(model, state, constants)
    calls = [wiring.accept(chunk) | wiring.constants for chunk in chunks]
    calls[0] |= wiring.first_state(calls[0])
    return Trial("your feeds", calls, wiring.state)


class Player:
    """Plays trials through one model in a child process. A failure is a result, not an error."""

    def __init__(
        self,
        model: onnx.ModelProto,
        runtime: str = "onnxruntime",
        options: Options | None = None,
        *,
        timeout: float = TIMEOUT_SECONDS,
        fresh: bool = False,
        adapter: str | None = None,
    ) -> None:
        self.model = model
        self._open = lambda: ChildSession(
            model, runtime, options, timeout=timeout, fresh=fresh, adapter=adapter
        )
        self._child: ChildSession | None = None
        self._refusal: RuntimeFailure | None = None

    def play(self, trial: Trial) -> Outcome:
        outcome = self._play_once(trial)
        if outcome.failure and parse(outcome.failure.message).was_killed:
            self._refusal = None  # the system may have been short of memory for other reasons
            return self._play_once(trial)
        return outcome

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _play_once(self, trial: Trial) -> Outcome:
        runs: list[Arrays] = []
        if self._refusal:
            return Outcome(runs, self._refusal)
        try:
            self._child = self._child or self._open()
            for _, outputs in trial.play(self._child.run, self.model):
                runs.append(outputs)
        except RuntimeFailure as failure:
            if failure.kind != "error":
                self.close()
            self._refusal = failure if failure.stage != "run" else None
            return Outcome(runs, failure)
        return Outcome(runs)


def attempt(
    model: onnx.ModelProto,
    trial: Trial,
    runtime: str = "onnxruntime",
    options: Options | None = None,
    *,
    timeout: float = TIMEOUT_SECONDS,
    fresh: bool = False,
) -> Outcome:
    """Load a model, play one trial, and let it go."""
    with Player(model, runtime, options, timeout=timeout, fresh=fresh) as player:
        return player.play(trial)

"""Run one model in several runtimes, and set their results and times side by side. Notebook 11."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from audionnx.compare.difference import Difference, difference
from audionnx.compare.noise import with_fixed_noise
from audionnx.errors import DownloadError, InputError, RuntimeFailure
from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.randomness import is_random
from audionnx.graph.signature import (
    Arrays,
    Feeds,
    input_specs,
    model_feeds,
    output_specs,
)
from audionnx.progress import progress
from audionnx.report import Block, Field, Report, Table
from audionnx.runtimes.child import TIMEOUT_SECONDS, ChildSession, Options
from audionnx.runtimes.protocol import RUNTIMES, check_runtime
from audionnx.stream.wiring import Wiring

TIMING_ROUNDS, TIMING_SECONDS = 10, 1.0


@dataclass(frozen=True)
class Setup:
    """A runtime with `options` (such as `providers` or `threads`; one thread by default), or with
    another version of the model, such as an int8 one."""

    runtime: str = "onnxruntime"
    options: Options = field(default_factory=dict)
    label: str | None = None
    model: ModelLike | None = None

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return self.label or (f"{self.runtime} ({settings})" if settings else self.runtime)


SetupLike = str | tuple[str, Options] | Setup


@dataclass
class Row:
    """One runtime's result. `provider` is what really ran it. Times are in seconds."""

    runtime: str
    loads: bool = False
    runs: bool = False
    error: str | None = None
    version: str | None = None
    provider: str | None = None
    load_seconds: float | None = None
    real_time_factor: float | None = None
    outputs: dict[str, Difference] = field(default_factory=dict)
    results: list[Arrays] = field(default_factory=list, repr=False)
    seconds: list[float] = field(default_factory=list, repr=False)

    @property
    def agree(self) -> bool:
        return self.runs and all(output.agree for output in self.outputs.values())

    @property
    def median_seconds(self) -> float | None:
        return float(np.median(self.seconds)) if self.seconds else None

    @property
    def p99_seconds(self) -> float | None:
        return float(np.percentile(self.seconds, 99)) if self.seconds else None


@dataclass(frozen=True)
class Comparison(Report):
    """A row for each runtime, also by name: `result["tract"]`. `against` is the reference."""

    rows: list[Row]
    against: str
    notes: list[str]

    @property
    def agree(self) -> bool:
        """False if any runtime fails or differs."""
        return all(row.agree for row in self.rows)

    def __getitem__(self, runtime: str) -> Row:
        return {row.runtime: row for row in self.rows}[runtime]

    def blocks(self) -> Iterator[Block]:
        yield Field("Agree", f"{'yes' if self.agree else 'NO'}, against {self.against}")
        lines: list[Sequence[object]] = []
        for row in self.rows:
            if not row.runs:
                lines.append(
                    [row.runtime, "", f"does not {'run' if row.loads else 'load'}", "", ""]
                )
            for name, found in row.outputs.items():
                where = f" from chunk {found.first_chunk}" if len(row.results) > 1 else ""
                verdict = f"{found.problem}{where}" if found.problem else "agrees"
                numbers = [f"{found.max_error:.1e}", f"{found.snr:.0f}"]
                lines.append([row.runtime, name, verdict, *numbers])
        yield Table(["runtime", "output", "result", "largest error", "SNR, dB"], lines)
        header = ["runtime", "ran on", "load, ms", "median, ms", "p99, ms", "real-time factor"]
        lines = []
        for row in (row for row in self.rows if row.runs):
            times = (row.load_seconds, row.median_seconds, row.p99_seconds)
            line = [row.runtime, row.provider, *(_figure(time, 1000) for time in times)]
            lines.append(line + [_figure(row.real_time_factor, 1)] * bool(row.real_time_factor))
        if lines:
            yield Table(header[: len(lines[0])], lines)
        yield from (Field(r.runtime, " ".join(r.error.split())[:400]) for r in self.rows if r.error)
        yield from self.notes


def compare(
    model: ModelLike,
    feeds: Feeds | Sequence[Feeds],
    runtimes: Sequence[SetupLike] | None = None,
    *,
    reference: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    constants: Feeds | None = None,
    chunk_seconds: float | None = None,
    rtol: float = 1e-3,
    atol: float | None = None,
    repeats: int = 200,
    timeout: float = TIMEOUT_SECONDS,
) -> Comparison:
    """Run `model` in each runtime, in child processes, and compare the outputs and the times.

    Results are held against `reference` (outputs by name, such as PyTorch's), or else against the
    first runtime that runs. `metrics.allowed_error` explains `rtol` and `atol`. The runtimes then
    take turns for up to `repeats` timed runs each, within about a second each.

    A list of feeds is a stream: each runtime carries its own `state` (default: `find_state`), and
    `reference` holds a value a chunk. `chunk_seconds` gives the real-time factor.
    """
    model, setups = as_model(model), as_setups(RUNTIMES if runtimes is None else runtimes)
    is_stream = not isinstance(feeds, Mapping)
    wiring = Wiring(model, state if is_stream else {}, constants)
    if isinstance(feeds, Mapping):
        chunks = [model_feeds(model, {**wiring.constants, **feeds})]
    else:
        chunks = [wiring.accept(chunk) | wiring.constants for chunk in feeds]
    if not chunks:
        raise InputError("The stream has no chunks. Pass a dict of feeds, or a list of them.")
    wanted = None if reference is None else _by_chunk(reference, model, is_stream, len(chunks))
    first_state = wiring.first_state(chunks[0])
    noise: Arrays = {}
    # One draw of noise fits only chunks of one shape.
    if len({tuple(np.shape(chunk[name]) for name in wiring.fed) for chunk in chunks}) == 1:
        model, noise = with_fixed_noise(model, chunks[0] | first_state)
    notes = ["The model is random, so every runtime was given the same noise."] * bool(noise)
    if is_random(model):
        notes.append(
            "The model's noise could not be held fixed, so its results may rightly differ."
        )

    rows = [Row(str(setup)) for setup in setups]
    with contextlib.ExitStack() as stack:
        entrants = []
        for setup, row in zip(setups, rows, strict=True):
            own = model if setup.model is None else as_model(setup.model)
            entrants.append(_Entrant(row, first_state | noise, wiring.state))
            entrants[-1].open(stack, own, setup, timeout)
        _take_turns(entrants, chunks)
        survivors = [entrant for entrant in entrants if entrant.row.runs]
        if wanted is None and len(survivors) == 1:
            survivors[0].confirm(chunks[0] | first_state)
        if not is_stream:
            _time(entrants, chunks[0], repeats)

    working = [row for row in rows if row.runs]
    against = "the reference" if wanted else working[0].runtime if working else "nothing"
    if working and wanted is None:
        names = [name for name in output_specs(model) if name not in wiring.state.values()]
        names = names or list(output_specs(model))
        wanted = {name: [result[name] for result in working[0].results] for name in names}
        notes += ["Only one runtime ran, so nothing checks its values."] * (len(working) == 1)
    for row in working:
        for name, values in (wanted or {}).items():
            got = [result.get(name, np.zeros(0)) for result in row.results]
            row.outputs[name] = difference(values, got, rtol, atol)
        if chunk_seconds and row.seconds:
            row.real_time_factor = float(np.mean(row.seconds)) / chunk_seconds
    return Comparison(rows, against, notes)


def as_setups(runtimes: Sequence[SetupLike]) -> list[Setup]:
    given = [runtimes] if isinstance(runtimes, str | Setup) else runtimes
    setups = [
        entry
        if isinstance(entry, Setup)
        else Setup(*entry)
        if type(entry) is tuple
        else Setup(entry)  # type: ignore[arg-type]
        for entry in given
    ]
    if not setups:
        raise InputError(f"Name at least one runtime, from: {', '.join(RUNTIMES)}.")
    for setup in setups:
        check_runtime(setup.runtime)
    return setups


class _Entrant:
    """One runtime's child process and state. A failure ends its part and is kept in its row."""

    def __init__(self, row: Row, state: Arrays, wiring: Mapping[str, str]) -> None:
        self.row, self._state, self._wiring = row, state, wiring

    def open(
        self, stack: contextlib.ExitStack, model: onnx.ModelProto, setup: Setup, timeout: float
    ) -> None:
        options = {"threads": 1, **setup.options}
        try:
            child = ChildSession(model, setup.runtime, options, timeout=timeout)
        except (RuntimeFailure, DownloadError) as failure:
            self.row.error = getattr(failure, "message", str(failure))
            return
        self._child = stack.enter_context(child)
        self._model, self._setup = model, setup
        # Another version of the model may have fewer inputs: a bound rate, or its own noise.
        self._inputs = input_specs(model, optional=True).keys()
        self.row.loads = self.row.runs = True
        self.row.version, self.row.provider = child.version, child.device
        self.row.load_seconds = child.load_seconds

    def timed(self, feeds: Arrays, repeats: int) -> tuple[Arrays, list[float]]:
        if self.row.runs:
            try:
                given = feeds | self._state
                return self._child.timed({n: given[n] for n in given if n in self._inputs}, repeats)
            except RuntimeFailure as failure:
                self.row.runs, self.row.error = False, failure.message
        return {}, []

    def confirm(self, feeds: Arrays) -> None:
        """On one thread OpenVINO swallows shape errors, and no other result is there to show it."""
        if check_runtime(self._setup.runtime) == "openvino":
            given = self._state | feeds
            try:
                with ChildSession(self._model, self._setup.runtime) as child:
                    child.run({name: given[name] for name in given if name in self._inputs})
            except RuntimeFailure as failure:
                self.row.runs, self.row.error = False, failure.message

    def step(self, feeds: Arrays) -> None:
        outputs, seconds = self.timed(feeds, 1)
        if self.row.runs:
            # The first run allocates, so it counts only until there is a second.
            self.row.seconds[: len(self.row.results) == 1] = []
            self.row.seconds += seconds
            self._state |= {name: outputs[made] for name, made in self._wiring.items()}
            self.row.results.append(outputs)


def _take_turns(entrants: list[_Entrant], chunks: list[Arrays], turn: int = 32) -> None:
    with progress("Comparing", len(chunks), " chunks") as bar:
        for start in range(0, len(chunks), turn):
            for entrant in entrants:
                for chunk in chunks[start : start + turn]:
                    entrant.step(chunk)
            bar.update(len(chunks[start : start + turn]))


def _time(entrants: list[_Entrant], feeds: Arrays, repeats: int) -> None:
    """Taking turns spreads a busy moment of the machine over all the runtimes."""
    if repeats < 1:
        return
    plans = []
    for entrant in entrants:
        _, seconds = entrant.timed(feeds, 1)  # a second run shows the warmed-up cost
        entrant.row.seconds = seconds
        count = min(repeats - 1, int(TIMING_SECONDS / max(sum(seconds), 1e-9)))
        plans.append(np.array_split(np.arange(count), TIMING_ROUNDS))
    for turns in zip(*plans, strict=True):
        for entrant, turn in zip(entrants, turns, strict=True):
            entrant.row.seconds += entrant.timed(feeds, len(turn))[1]


def _by_chunk(
    reference: Mapping[str, Any], model: onnx.ModelProto, is_stream: bool, count: int
) -> dict[str, Sequence[Any]]:
    names = list(output_specs(model))
    if not isinstance(reference, Mapping) or not reference or not set(reference) <= set(names):
        raise InputError(f"reference must be a dict of arrays, named from the outputs {names}.")
    for name, values in reference.items():
        if is_stream and len(values) != count:
            raise InputError(f"The reference {name!r} has {len(values)} chunks, not {count}.")
    return {name: values if is_stream else [values] for name, values in reference.items()}


def _figure(value: float | None, scale: float) -> str:
    return "" if value is None else np.format_float_positional(value * scale, 3, False, False, "-")

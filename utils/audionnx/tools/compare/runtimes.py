"""Run one model in several runtimes, and set their results and times side by side. Notebook 11."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from audionnx.core.errors import DownloadError, InputError, RuntimeFailure
from audionnx.core.model import ModelLike, as_model
from audionnx.core.report import Block, Field, Report, Table, progress
from audionnx.core.runtimes import RUNTIMES, Options, check_runtime
from audionnx.core.session import TIMEOUT_SECONDS, Outcome, Session, Setup
from audionnx.core.signature import Arrays, Feeds, output_specs
from audionnx.core.state import ManyFeeds, Trial, as_trial
from audionnx.verify.agreement import Difference, Tolerance
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Status, Verdict

TIMING_ROUNDS, TIMING_SECONDS = 10, 1.0
FEWEST_FOR_P99 = 100  # with fewer timings, the 99th percentile is only the slowest call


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
    verdict: Status = "fails"

    @property
    def agree(self) -> bool:
        return self.verdict == "matches"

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
        """False if any runtime fails or differs, or if that could not be decided."""
        return all(row.agree for row in self.rows)

    @property
    def undecided(self) -> bool:
        """Nothing is known to be wrong, but not everything could be checked. `notes` say why."""
        return not self.agree and all(row.verdict in ("matches", "undecided") for row in self.rows)

    def __getitem__(self, runtime: str) -> Row:
        return {row.runtime: row for row in self.rows}[runtime]

    def blocks(self) -> Iterator[Block]:
        answer = "yes" if self.agree else "undecided" if self.undecided else "NO"
        yield Field("Agree", f"{answer}, against {self.against}")
        lines: list[Sequence[object]] = []
        for row in self.rows:
            if not row.runs:
                lines.append(
                    [row.runtime, "", f"does not {'run' if row.loads else 'load'}", "", ""]
                )
            elif not row.outputs:
                lines.append([row.runtime, "", row.verdict, "", ""])
            for name, found in row.outputs.items():
                where = f" from chunk {found.first_chunk}" if len(row.results) > 1 else ""
                verdict = f"{found.problem}{where}" if found.problem else "agrees"
                verdict = "undecided" if row.verdict == "undecided" else verdict
                numbers = [f"{found.max_error:.1e}", f"{found.snr:.0f}"]
                lines.append([row.runtime, name, verdict, *numbers])
        yield Table(["runtime", "output", "result", "largest error", "SNR, dB"], lines)
        lines = []
        for row in (row for row in self.rows if row.runs):
            tail = row.p99_seconds if len(row.seconds) >= FEWEST_FOR_P99 else None
            times = [_figure(time, 1000) for time in (row.load_seconds, row.median_seconds, tail)]
            lines.append([row.runtime, row.provider, *times, _figure(row.real_time_factor, 1)])
        if lines:
            header = ["runtime", "ran on", "load, ms", "median, ms", "p99, ms", "real-time factor"]
            shown = [any(column) for column in zip(*lines, strict=True)]
            titles, *cells = (list(itertools.compress(line, shown)) for line in [header, *lines])
            yield Table(list(map(str, titles)), cells)
        yield from (Field(r.runtime, " ".join(r.error.split())[:400]) for r in self.rows if r.error)
        yield from self.notes


def compare(
    model: ModelLike,
    feeds: ManyFeeds,
    runtimes: Sequence[SetupLike] | None = None,
    *,
    reference: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    constants: Feeds | None = None,
    chunk_seconds: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    repeats: int = 200,
    timeout: float = TIMEOUT_SECONDS,
) -> Comparison:
    """Run a model in each runtime, in child processes, and compare the outputs and the times.

    docs/verdicts.md says what each result is held against, and how closely.

    Args:
        model: A path or an `onnx.ModelProto`.
        feeds: One dict of arrays, or a list of them. A list that leaves the state out is a
            stream, through which each runtime carries its own.
        runtimes: Names or `Setup` objects. The default is all three runtimes.
        reference: The true outputs by name, such as PyTorch's. For a list, a value for each.
        state: `{input: output}`. The default is what `find_state` finds.
        constants: Feeds that are the same for every chunk.
        chunk_seconds: The audio in one chunk, which gives the real-time factor.
        rtol: With `atol`, replaces the measured tolerance by `metrics.allowed_error`, against
            the first runtime that runs. If only one of them is given, `rtol` is 0.001.
        atol: See `rtol`.
        repeats: The most timed runs in each runtime. They take turns, for about a second each.
            The table gives a 99th percentile only from 100 or more.
        timeout: Seconds allowed for each load and each run.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { y = Tanh(x) }")
        >>> ax.compare(model, {"x": [0.5, -2.0]}, ["onnxruntime", "tract"]).agree
        True
    """
    model, setups = as_model(model), as_setups(RUNTIMES if runtimes is None else runtimes)
    tolerance, is_stream = Tolerance(rtol, atol), not isinstance(feeds, Mapping)
    trial = as_trial(model, feeds, state, constants)
    expected = (
        None if reference is None else _by_chunk(reference, model, is_stream, len(trial.calls))
    )
    versions = [model if setup.model is None else as_model(setup.model) for setup in setups]
    results = [name for name in output_specs(versions[0]) if name not in trial.state.values()]
    with contextlib.ExitStack() as stack:
        judge = Judge(
            versions[0], trial, tolerance, expected=expected, outputs=results, timeout=timeout
        )
        stack.enter_context(judge)
        entrants = []
        for setup, version in zip(setups, versions, strict=True):
            entrants.append(_Entrant(setup, judge.noise.held_in(version), judge.trial))
            entrants[-1].open(stack, timeout)
        _take_turns(entrants, len(trial.calls))
        if not is_stream:
            _time(entrants, repeats)
        verdicts = _judged(judge, [entrant for entrant in entrants if entrant.row.runs])

    rows = [entrant.row for entrant in entrants]
    for row in rows:
        if chunk_seconds and row.runs and row.seconds:
            row.real_time_factor = float(np.mean(row.seconds)) / chunk_seconds
    notes = [note for verdict in verdicts for note in verdict.notes]
    notes += [verdict.reason for verdict in verdicts if verdict.undecided]
    if judge.noise.sources:
        notes.insert(0, "The model is random, so every runtime was given the same noise.")
    against = next((verdict.against for verdict in verdicts if verdict.against), "nothing")
    return Comparison(rows, against, list(dict.fromkeys(notes)))


def _judged(judge: Judge, entrants: list["_Entrant"]) -> list[Verdict]:
    if entrants and not judge.tolerance.is_measured:
        judge.prefer(entrants[0].setup, Outcome(entrants[0].row.results))
    # The other runtimes go first: one that agrees spares ONNX Runtime a second opinion.
    ordered = sorted(entrants, key=lambda entrant: entrant.setup.runtime.startswith("onnxruntime"))
    verdicts = []
    for entrant in ordered:
        verdict = judge.assess(Outcome(entrant.row.results), entrant.setup, entrant.model)
        verdict = judge.unless_blank(verdict)
        entrant.row.verdict, entrant.row.outputs = (
            "undecided" if verdict.undecided else verdict.verdict,
            verdict.outputs,
        )
        verdicts.append(verdict)
    return verdicts[::-1]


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

    def __init__(self, setup: Setup, model: onnx.ModelProto, trial: Trial) -> None:
        self.setup, self.model, self.row = setup, model, Row(str(setup))
        self._calls = trial.play(self._run, model)
        self._last_feeds: Arrays = {}

    def open(self, stack: contextlib.ExitStack, timeout: float) -> None:
        options = {"threads": 1, **self.setup.options}
        try:  # in a fresh process, or its load time would depend on what ran before
            child = Session(
                self.model, self.setup.runtime, options, timeout=timeout, fresh=True
            ).load()
        except (RuntimeFailure, DownloadError) as failure:
            self.row.error = getattr(failure, "message", str(failure))
            return
        self._child = stack.enter_context(child)
        self.row.loads = self.row.runs = True
        self.row.version, self.row.provider = child.version, child.device
        self.row.load_seconds = child.load_seconds

    def advance(self, calls: int) -> None:
        with self._noting_failure():
            for _, outputs in itertools.islice(self._calls, calls * self.row.runs):
                self.row.results.append(outputs)

    def repeat(self, times: int) -> list[float]:
        """The seconds that the last call takes when it is made again."""
        with self._noting_failure():
            return self._child.timed(self._last_feeds, times)[1] if self.row.runs else []
        return []

    def _run(self, feeds: Arrays) -> Arrays:
        self._last_feeds = feeds
        outputs, seconds = self._child.timed(feeds, 1)
        if len(self.row.results) == 1:  # the first run allocates, so a second one replaces it
            self.row.seconds.clear()
        self.row.seconds += seconds
        return outputs

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeFailure as failure:
            self.row.runs, self.row.error = False, failure.message


def _take_turns(entrants: list[_Entrant], count: int, turn: int = 32) -> None:
    with progress("Comparing", count, " chunks") as bar:
        for start in range(0, count, turn):
            for entrant in entrants:
                entrant.advance(turn)
            bar.update(min(turn, count - start))


def _time(entrants: list[_Entrant], repeats: int) -> None:
    """Taking turns spreads a busy moment of the machine over all the runtimes."""
    if repeats < 1:
        return
    plans = []
    for entrant in entrants:
        entrant.row.seconds = entrant.repeat(1)  # a second run shows the warmed-up cost
        count = min(repeats - 1, int(TIMING_SECONDS / max(sum(entrant.row.seconds), 1e-9)))
        plans.append(np.array_split(np.arange(count), TIMING_ROUNDS))
    for turns in zip(*plans, strict=True):
        for entrant, turn in zip(entrants, turns, strict=True):
            entrant.row.seconds += entrant.repeat(len(turn))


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

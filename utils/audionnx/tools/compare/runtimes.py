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

CHUNKS_A_TURN = 32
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
    results: list[Arrays] = field(default_factory=list, repr=False)
    seconds: list[float] = field(default_factory=list, repr=False)
    check: Verdict = field(default=Verdict("not checked", "It has not run."), repr=False)

    @property
    def verdict(self) -> Status:
        if not self.runs:
            return "fails"
        return "undecided" if self.check.undecided else self.check.verdict

    @property
    def outputs(self) -> dict[str, Difference]:
        return self.check.outputs

    @property
    def agree(self) -> bool:
        return self.check.matches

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
        yield Table(
            ["runtime", "output", "result", "largest error", "SNR, dB"],
            [line for row in self.rows for line in _result_lines(row)],
        )
        if lines := [_time_line(row) for row in self.rows if row.runs]:
            header = [title for title in lines[0] if any(line[title] for line in lines)]
            yield Table(header, [[line[title] for title in header] for line in lines])
        yield from (Field(r.runtime, " ".join(r.error.split())[:400]) for r in self.rows if r.error)
        yield from self.notes


def _result_lines(row: Row) -> Iterator[list[str]]:
    if not row.outputs:
        failure = "does not run" if row.loads else "does not load"
        yield [row.runtime, "", row.verdict if row.runs else failure, "", ""]
    for name, found in row.outputs.items():
        where = f" from chunk {found.first_chunk}" if len(row.results) > 1 else ""
        verdict = f"{found.problem}{where}" if found.problem else "agrees"
        verdict = "undecided" if row.check.undecided else verdict
        yield [row.runtime, name, verdict, f"{found.max_error:.1e}", f"{found.snr:.0f}"]


def _time_line(row: Row) -> dict[str, str | None]:
    return {
        "runtime": row.runtime,
        "ran on": row.provider,
        "load, ms": _figure(row.load_seconds, 1000),
        "median, ms": _figure(row.median_seconds, 1000),
        "p99, ms": _figure(row.p99_seconds, 1000) if len(row.seconds) >= FEWEST_FOR_P99 else "",
        "real-time factor": _figure(row.real_time_factor, 1),
    }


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

    docs/repair.md#what-verified-means says what each result is held against, and how closely.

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
    expected = _by_chunk(reference, model, is_stream, len(trial.calls))
    versions = [model if setup.model is None else as_model(setup.model) for setup in setups]
    results = [name for name in output_specs(versions[0]) if name not in trial.state.values()]
    judge = Judge(
        versions[0], trial, tolerance, expected=expected, outputs=results, timeout=timeout
    )
    rows = [Row(str(setup)) for setup in setups]
    with judge, contextlib.ExitStack() as stack:
        entrants, turns = [], []
        for row, setup, version in zip(rows, setups, versions, strict=True):
            version, options = judge.noise.held_in(version), {"threads": 1, **setup.options}
            # In a fresh process, or its load time would depend on what ran before.
            session = Session(version, setup.runtime, options, timeout=timeout, fresh=True)
            entrants.append((row, setup, version))
            turns.append(
                _turns(row, stack.enter_context(session), judge.trial, 0 if is_stream else repeats)
            )
        # Taking turns spreads a busy moment of the machine over all the runtimes.
        with progress("Comparing", len(trial.calls), " chunks") as bar:
            for chunks in itertools.zip_longest(*turns, fillvalue=0):
                bar.update(max(chunks))

        ran = [(row, setup, version) for row, setup, version in entrants if row.runs]
        if ran and not tolerance.is_measured:
            judge.prefer(ran[0][1], Outcome(ran[0][0].results))
        # The other runtimes go first: one that agrees spares ONNX Runtime a second opinion.
        ran.sort(key=lambda entrant: entrant[1].runtime.startswith("onnxruntime"))
        for row, setup, version in ran:
            row.check = judge.unless_blank(judge.assess(Outcome(row.results), setup, version))
            if chunk_seconds and row.seconds:
                row.real_time_factor = float(np.mean(row.seconds)) / chunk_seconds

    verdicts = [row.check for row, _, _ in reversed(ran)]
    notes = [note for verdict in verdicts for note in verdict.notes]
    notes += [verdict.reason for verdict in verdicts if verdict.undecided]
    if judge.noise.sources:
        notes.insert(0, "The model is random, so every runtime was given the same noise.")
    against = next((verdict.against for verdict in verdicts if verdict.against), "nothing")
    return Comparison(rows, against, list(dict.fromkeys(notes)))


def _turns(row: Row, session: Session, trial: Trial, repeats: int) -> Iterator[int]:
    """Fill in one runtime's row, a turn at a time. Yields how many chunks each turn played."""

    def run(feeds: Arrays) -> Arrays:
        outputs, seconds = session.timed(feeds, 1)
        row.seconds += seconds
        return outputs

    try:
        row.version, row.provider = session.load().version, session.device
        row.loads, row.load_seconds = True, session.load_seconds
        yield 0
        calls = trial.play(run, session.model)
        while played := list(itertools.islice(calls, CHUNKS_A_TURN)):
            row.results += [outputs for _, outputs in played]
            feeds = played[-1][0]
            yield len(played)
        row.seconds = row.seconds[1:] or row.seconds  # the first run allocates
        if repeats > 0:
            row.seconds = session.timed(feeds, 1)[1]
            count = min(repeats - 1, int(TIMING_SECONDS / max(row.seconds[0], 1e-9)))
            for turn in np.array_split(np.arange(count), TIMING_ROUNDS):
                yield 0
                row.seconds += session.timed(feeds, len(turn))[1]
        row.runs = True
    except RuntimeFailure as failure:
        row.error, row.check = failure.message, Verdict.of_failure(failure)
    except DownloadError as error:
        row.error, row.check = str(error), Verdict("not checked", str(error))


def as_setups(runtimes: Sequence[SetupLike]) -> list[Setup]:
    setups = []
    for entry in [runtimes] if isinstance(runtimes, str | Setup) else runtimes:
        if not isinstance(entry, Setup):
            entry = Setup(*entry) if isinstance(entry, tuple) else Setup(entry)
        check_runtime(entry.runtime)
        setups.append(entry)
    if not setups:
        raise InputError(f"Name at least one runtime, from: {', '.join(RUNTIMES)}.")
    return setups


def _by_chunk(
    reference: Mapping[str, Any] | None, model: onnx.ModelProto, is_stream: bool, count: int
) -> dict[str, Sequence[Any]] | None:
    if reference is None:
        return None
    names = list(output_specs(model))
    if not isinstance(reference, Mapping) or not reference or not set(reference) <= set(names):
        raise InputError(f"reference must be a dict of arrays, named from the outputs {names}.")
    for name, values in reference.items():
        if is_stream and len(values) != count:
            raise InputError(f"The reference {name!r} has {len(values)} chunks, not {count}.")
    return {name: values if is_stream else [values] for name, values in reference.items()}


def _figure(value: float | None, scale: float) -> str:
    return "" if value is None else np.format_float_positional(value * scale, 3, False, False, "-")

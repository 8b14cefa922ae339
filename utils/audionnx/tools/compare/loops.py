"""Check a streaming loop, and name its mistake by making each one in turn. See notebook 07."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from audionnx.core.errors import InputError, RuntimeFailure
from audionnx.core.model import ModelLike, as_model
from audionnx.core.report import Block, Field, Report, progress
from audionnx.core.session import TIMEOUT_SECONDS
from audionnx.core.signature import Arrays, Feeds
from audionnx.core.stream import Stream
from audionnx.verify.agreement import Tolerance, difference
from audionnx.verify.rounding import DRAWS, Rounding

logger = logging.getLogger(__name__)

CHUNKS_AFTER_FIRST = 24  # how far past the first difference a mistake must reproduce the user's run
PLAIN_FAULT = 0.01  # a relative error that rounding seldom explains
Edit = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class LoopCheck(Report):
    """`slip` is "state dropped", "state swapped", "context missing", "scale", "shift in time",
    "state kept", "wrong length" or "unknown"; None if the loop is right. Of two mistakes at once,
    it is the one about state, and `detail` has both."""

    first_chunk: int | None
    slip: str | None
    detail: str
    reference: list[np.ndarray] = field(repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return self.slip is None

    def blocks(self) -> Iterator[Block]:
        if not self.ok:
            yield Field("First chunk that differs", self.first_chunk)
            yield Field("Likely mistake", self.slip)
        yield self.detail


def check_loop(
    model: ModelLike,
    chunks: Sequence[Feeds] | np.ndarray,
    results: Sequence[Any] | np.ndarray,
    *,
    output: str | None = None,
    state: Mapping[str, str] | None = None,
    constants: Feeds | None = None,
    initial: Feeds | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> LoopCheck:
    """Hold the results of your own streaming loop against `Stream`, on the same audio.

    Args:
        model: A path or an `onnx.ModelProto`.
        chunks: The correct feeds of each step, context included: dicts, or arrays if the model
            takes one input.
        results: What your loop gave, one for each chunk.
        output: Which output you collected. The default is the first.
        state, constants, initial: As for `Stream`.
        rtol, atol: Replace the measured tolerance, as in `compare`.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[1] x, float[1] h) => (float[1] y, float[1] h_out) {"
        ...               "h_out = Add(x, h)  y = Neg(h_out) }")
        >>> ax.check_loop(model, np.float32([[1], [2], [4]]), [[-1.0], [-2.0], [-4.0]]).slip
        'state dropped'
    """
    stream = Stream(model, state=state, constants=constants, initial=initial)
    if isinstance(chunks, np.ndarray) and chunks.ndim == 1 and len(chunks) > len(results):
        raise InputError("chunks is one flat recording. Cut it into feeds with split_chunks.")
    first_input = next(iter(stream.wiring.fed), "")
    feeds = [stream.wiring.check(c if isinstance(c, Mapping) else {first_input: c}) for c in chunks]
    if not feeds or not len(results):
        raise InputError("There is nothing to check: chunks and results must not be empty.")
    names = list(stream.step(feeds[0]))
    if not names or (output is not None and output not in names):
        raise InputError(f"output must be one of the non-state outputs: {names}.")
    name = output or names[0]

    def replay(steps: list[Arrays], on_state: Edit | None = None) -> list[np.ndarray]:
        stream.reset()
        made = []
        with progress("Replaying", len(steps), " chunks") as bar:
            for step in steps:
                made.append(stream.step(step)[name].ravel().astype(np.float64))
                if on_state:
                    stream.restore(on_state(stream.snapshot()))
                bar.update()
        return made

    def first_wrong(wanted: list[np.ndarray], allowed: Tolerance, spread: Any = None) -> int | None:
        count = min(len(wanted), len(yours))
        spread = spread if spread is None else spread[: sum(map(len, wanted[:count]))]
        return difference(wanted[:count], yours[:count], allowed, spread).first_chunk

    tolerance, reference = Tolerance(rtol, atol), replay(feeds)
    yours = [np.asarray(r[name] if isinstance(r, Mapping) else r, float).ravel() for r in results]
    if len(yours) != len(reference) and sum(map(len, yours)) == sum(map(len, reference)):
        yours = np.split(np.concatenate(yours), np.cumsum([len(r) for r in reference])[:-1])
    first = first_wrong(reference, tolerance, np.zeros(sum(map(len, reference))))
    if first is not None and tolerance.is_measured:
        # Rounding is dear to measure, so a plain fault is first tried on the chunks up to it.
        plain = first_wrong(reference, Tolerance(PLAIN_FAULT))
        stop = len(feeds) if plain is None else min(plain + CHUNKS_AFTER_FIRST, len(feeds))
        with contextlib.closing(Rounding(as_model(model), TIMEOUT_SECONDS)) as rounding:
            for count in sorted({stop, len(feeds)}):
                trial = stream.wiring.trial(feeds[:count], "the chunks")
                spread = rounding.spread(trial, name, DRAWS[-1])
                if (first := first_wrong(reference[:count], tolerance, spread)) is not None:
                    break
    if first is None:
        if len(yours) == len(reference):
            return LoopCheck(None, None, f"All {len(yours)} chunks match.", reference)
        detail = f"You have {len(yours)} results for {len(feeds)} chunks. Check the last chunk."
        return LoopCheck(min(len(yours), len(feeds)), "wrong length", detail, reference)

    if found := _rescaled_or_shifted(np.concatenate(reference), np.concatenate(yours), reference):
        return LoopCheck(first, *found, reference)
    count = first + CHUNKS_AFTER_FIRST
    of_state = list(_state_slips(stream.snapshot()))
    of_feeds = list(_feed_slips(feeds, count + 1))
    slips: list[tuple[str, str, list[Arrays], Edit | None]]
    slips = [(slip, detail, feeds, edit) for slip, detail, edit in of_state]
    slips += [(slip, detail, steps, None) for slip, detail, steps in of_feeds]
    for (slip, detail, edit), (_, also, steps) in itertools.product(of_state[:4], of_feeds):
        slips.append((slip, f"{detail}, and {also}", steps, edit))
    for slip, detail, steps, on_state in slips:
        try:
            # Most guesses are far off from the start, and need not be played up to a late fault.
            if first > CHUNKS_AFTER_FIRST:
                start = replay(steps[:CHUNKS_AFTER_FIRST], on_state)
                if first_wrong(start, Tolerance(max(rtol or 0, 0.1), atol)) is not None:
                    continue
            attempt = replay(steps[:count], on_state)
        except (InputError, RuntimeFailure) as error:
            logger.debug("The model refuses %r, so the loop did not do that: %s", detail, error)
            continue
        if len(attempt) > first and first_wrong(attempt, Tolerance(rtol or 1e-3, atol)) is None:
            return LoopCheck(first, slip, f"Your results are what you get if {detail}.", reference)
    if held := _held_state(stream, feeds, name, yours, Tolerance(rtol or 1e-3, atol)):
        detail = f"Your results are what you get if the old state is kept after chunks {held[:8]}."
        best = [int(result.argmax()) for result in yours[:-1]]
        if held == [index for index, token in enumerate(best) if token == best[held[0]]]:
            detail += (
                f" Those are the chunks whose best token is {best[held[0]]}. If that is a "
                "transducer's blank, your loop is right."
            )
        return LoopCheck(first, "state kept", detail, reference)
    detail = "No usual mistake gives your results. Compare your feeds at that chunk with these."
    return LoopCheck(first, "unknown", detail, reference)


def _held_state(
    stream: Stream, feeds: list[Arrays], output: str, yours: list[np.ndarray], allowed: Tolerance
) -> list[int]:
    """The chunks after which the loop did not advance its state, if that explains every result."""

    def gives(step: Arrays, result: np.ndarray) -> bool:
        made = stream.step(step)[output].ravel().astype(np.float64)
        return difference([made], [result], allowed).agree

    stream.reset()
    held: list[int] = []
    earlier: Arrays = {}
    for index, (step, result) in enumerate(zip(feeds, yours, strict=False)):
        current = stream.snapshot()
        if gives(step, result):
            earlier = current
            continue
        stream.restore(earlier)
        if not gives(step, result):
            return []
        held.append(index - 1)
    return held


def _state_slips(state: Arrays) -> Iterator[tuple[str, str, Edit]]:
    def changing(name: str, change: Callable[..., np.ndarray], *arguments: Any) -> Edit:
        return lambda arrays: arrays | {name: change(arrays[name], *arguments)}

    def swapping(a: str, b: str) -> Edit:
        return lambda arrays: arrays | {a: arrays[b], b: arrays[a]}

    if state:
        yield "state dropped", "every chunk starts from zero state", lambda arrays: {}
    for name, array in state.items():
        yield "state dropped", f"{name!r} is never fed back", changing(name, np.zeros_like)
        for axis in (axis for axis, size in enumerate(array.shape) if size == 2):
            halves = f"the halves of {name!r} on axis {axis}"
            yield "state swapped", f"{halves} change places", changing(name, np.flip, axis)
            for kept in np.eye(2, dtype=array.dtype):
                edit = changing(name, np.multiply, kept.reshape(2, *[1] * (array.ndim - axis - 1)))
                yield "state dropped", f"only one of {halves} is fed back", edit
    for a, b in itertools.combinations(state, 2):
        if state[a].shape == state[b].shape:
            yield "state swapped", f"{a!r} and {b!r} change places", swapping(a, b)


def _feed_slips(stream: list[Arrays], count: int) -> Iterator[tuple[str, str, list[Arrays]]]:
    """The first `count` chunks, as each mistake would feed them."""
    feeds = stream[:count]

    def replacing(name: str, arrays: Iterable[np.ndarray]) -> list[Arrays]:
        return [chunk | {name: array} for chunk, array in zip(feeds, arrays, strict=False)]

    yield "shift in time", "the first chunk is skipped", feeds[1:]
    for name in (name for name, x in feeds[0].items() if x.dtype.kind == "f" and x.ndim):
        arrays, context = [chunk[name] for chunk in feeds], _overlap([c[name] for c in stream])
        if context:
            what = f"the {context} samples of context in {name!r}"
            new = [array[..., context:] for array in arrays]
            zeros = np.zeros_like(arrays[0][..., :context])
            yield "context missing", f"{what} are left out", replacing(name, new)
            for side, order in (("before", 1), ("after", -1)):
                padded = (np.concatenate([zeros, x][::order], axis=-1) for x in new)
                yield "context missing", f"{what} are zeros {side} it", replacing(name, padded)
            audio, width = np.concatenate(new, axis=-1), arrays[0].shape[-1]
            starts = range(0, audio.shape[-1] - width + 1, width - context)
            early = replacing(name, (audio[..., start : start + width] for start in starts))
            yield "shift in time", f"{what} come after the chunk, not before it", early
        for scale in (32768, 32767, 1 / 32768, 2**31, 2**23, 128, 2, 0.5):
            if scale <= float(np.finfo(arrays[0].dtype).max):
                scaled = replacing(name, (array * scale for array in arrays))
                yield "scale", f"{name!r} is multiplied by {scale:g}", scaled


def _overlap(chunks: list[np.ndarray]) -> int:
    """How many samples at the start of each chunk repeat the end of the one before."""
    if len({chunk.shape for chunk in chunks}) > 1:
        return 0
    pairs = [pair for pair in itertools.pairwise(chunks) if np.ptp(pair[1])]
    for size in range(chunks[0].shape[-1] - 1 if pairs else 0, 0, -1):
        if all(np.array_equal(a[..., -size:], b[..., :size]) for a, b in pairs):
            return size
    return 0


def _rescaled_or_shifted(
    wanted: np.ndarray, got: np.ndarray, chunks: list[np.ndarray]
) -> tuple[str, str] | None:
    """The mistakes that show in the results alone."""

    def matches(a: np.ndarray, b: np.ndarray) -> bool:
        return bool(np.ptp(a) > 0 and np.linalg.norm(a - b) < 0.01 * np.linalg.norm(a - a.mean()))

    size = min(len(wanted), len(got))
    a, b = wanted[:size], got[:size]
    if size < 4 or not a.any() or not np.isfinite(b).all():
        return None
    gain = a @ b / (a @ a)
    if abs(gain - 1) > 1e-3 and matches(a * gain, b):
        return "scale", f"Your results are {gain:.4g} times the reference."
    spectra = [np.fft.rfft(x - x.mean(), 2 * size) for x in (a, b)]
    likeness = np.fft.irfft(spectra[1] * spectra[0].conj())
    step = len(chunks[0])
    peaks = (np.argsort(likeness)[-8:] + size) % (2 * size) - size
    for lag in sorted({*peaks.tolist(), step, -step, 2 * step, -2 * step} - {0}, key=abs):
        early, late = (a, b) if lag > 0 else (b, a)
        if abs(lag) <= size // 2 and matches(early[: -abs(lag)], late[abs(lag) :]):
            amount = f"{abs(lag)} values" if lag % step else f"{abs(lag) // step} chunk(s)"
            return "shift in time", f"Your results come {amount} {'late' if lag > 0 else 'early'}."
    return None

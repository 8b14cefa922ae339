"""Faults that show in the feeds alone, before any runtime is asked."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from audionnx.diagnose.result import Diagnosis
from audionnx.graph.feeds import is_state
from audionnx.graph.signature import Arrays, Feeds, input_specs, model_feeds
from audionnx.report import shape_text


def wrong_feed(model: onnx.ModelProto, feeds: Feeds) -> Diagnosis | None:
    if not isinstance(feeds, Mapping):
        model_feeds(model, feeds)  # raises: this is a mistake in the call, not a fault to find
    specs, required = input_specs(model, optional=True), input_specs(model)
    missing = [name for name in required if name not in feeds]
    unknown = [name for name in feeds if name not in specs]
    problems = []
    for name in (name for name in specs if name in feeds):
        try:
            specs[name].accept(feeds[name])
        except ValueError as error:
            problems.append((name, str(error)))
    evidence = [text for _, text in problems]
    if missing or unknown:
        faults = [f"lack {', '.join(map(repr, missing))}"] if missing else []
        faults += [f"have {', '.join(map(repr, unknown))}, which the model does not take"] * bool(
            unknown
        )
        listed = ", ".join(f"{spec.name!r} ({spec})" for spec in required.values())
        fix = f"Feed exactly these: {listed or 'nothing'}."
        kind = "wrong_feed"
        if any(is_state(specs[name]) for name in missing):
            kind, fix = "wrong_state", f"{fix} State starts as zeros; then carry it between calls."
        cause = f"The feeds {' and '.join(faults)}."
        return Diagnosis(kind, cause, fix, str((missing + unknown)[0]), evidence=evidence)
    if not problems:
        return None
    name, text = problems[0]
    cause, _, fix = text.partition(". ")
    found = Diagnosis("wrong_feed", f"{cause.rstrip('.')}.", fix, name, evidence=evidence[1:])
    if fix or "must have" not in text:
        return found.but(fix=fix or f"Feed {specs[name]}.")
    given, wanted = np.shape(feeds[name]), specs[name].shape or ()
    fix = f"Feed {shape_text(wanted)}: add or drop the batch axis, and mix stereo down to mono."
    if len(given) != len(wanted):
        return found.but(fix=fix if wanted else "Feed a scalar with no axes: numpy.array(value).")
    for a, b in itertools.combinations(range(len(given)), 2):
        turned = np.swapaxes(feeds[name], a, b).shape
        if all(
            size == got for size, got in zip(wanted, turned, strict=True) if isinstance(size, int)
        ):
            return found.but(fix=f"Swap its axes {a} and {b}, which gives {shape_text(turned)}.")
    sizes = [
        size
        for size, got in zip(wanted, given, strict=True)
        if isinstance(size, int) and size != got
    ]
    if len(sizes) > 1 or is_state(specs[name]):
        return found.but(fix=f"Feed {shape_text(wanted)}. Check the order of the axes too.")
    fix = f"Pad, cut or chunk it to {sizes[0]}, or export the model again with that axis dynamic."
    return found.but(fix=fix, nearest_length=sizes[0])


def scale_notes(feeds: Arrays) -> Iterator[str]:
    """A waveform of huge floats runs, and is misheard. Some models do want them, so only say so."""
    for name, array in feeds.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size >= 80:
            swings = array.min() < -100 and array.max() > 100
            if swings and array.size <= 2 * max(array.shape):
                yield (
                    f"Input {name!r} peaks at {abs(array).max():.0f}. If it is audio, most models "
                    "want it between -1 and 1: divide int16 values by 32768."
                )

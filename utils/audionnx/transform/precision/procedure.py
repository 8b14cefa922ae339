"""Convert a model, measure it, and keep in float32 the nodes that the target needs."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from audionnx.errors import InputError, logged
from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.nodes import default_opset
from audionnx.graph.signature import Arrays, check_names, output_specs
from audionnx.graph.state import find_state
from audionnx.progress import progress
from audionnx.runtimes.process import reusing_workers
from audionnx.runtimes.protocol import check_runtime
from audionnx.runtimes.trials import ManyFeeds, as_trial
from audionnx.tracing.tracer import Tracer
from audionnx.transform.precision.extremes import Extremes
from audionnx.transform.precision.half import Float16
from audionnx.transform.precision.integer import Int8
from audionnx.transform.precision.reasons import float16_reasons, int8_reasons
from audionnx.transform.precision.result import Shrunk
from audionnx.transform.precision.search import Meter, by_harm, fewest_in_time
from audionnx.transform.precision.source import Source
from audionnx.transform.precision.unbounded import BRANCH, unbounded_nodes
from audionnx.verify.agreement import Tolerance

DEFAULT_SNR = {"float16": 45.0, "int8": 30.0}
FEW = 3  # up to this many kept nodes keep their float32 weights too
TRACED_CALLS = 8  # about this many are followed, to see which branches they take


@reusing_workers()
def shrink(
    model: ModelLike,
    to: str,
    feeds: ManyFeeds,
    *,
    min_snr: float | None = None,
    runtime: str = "onnxruntime",
    state: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    unsigned: bool = True,
) -> Shrunk:
    """A float16 or int8 copy of a model, with the fewest nodes left in float32. Notebook 19.

    Inputs and outputs keep their types. int8 is dynamic quantization. float16 must also hold on
    silence and at full scale. Running sums, and branches that the feeds miss, stay in float32.

    Args:
        model: A path or an `onnx.ModelProto`, in float32.
        to: `"float16"` or `"int8"`.
        feeds: One dict of arrays, or a list of them, as in `compare`.
        min_snr: What each output must reach, in dB: by default 45 for float16 and 30 for int8.
        runtime: Where the copy is measured. The reference is the original in ONNX Runtime.
        state: `{input: output}`, for a list of chunks. The default is what `find_state` finds.
        outputs: Those to judge. The default is all but a stream's state.
        unsigned: Store matrices as uint8. If false they are signed, which is faster on a CPU with
            VNNI, and have 7 bits, so that they cannot saturate on one without.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> from audionnx.graph.text import parse
        >>> model = parse('''g (float[N] x) => (float[N] y) {
        ...     power = Mul(x, x)
        ...     level = Log(power)
        ...     y = Neg(level)
        ... }''')
        >>> result = ax.shrink(model, "float16", {"x": np.float32([3, 500, 20000])})
        >>> result.kept, result.reasons["power"]
        (['power', 'level'], 'overflow: its output reaches 4e+08, and float16 ends at 65504')
    """
    if not isinstance(to, str) or to not in DEFAULT_SNR:
        raise InputError(f"`to` must be 'float16' or 'int8', not {to!r}.")
    check_runtime(runtime)
    Tolerance(min_snr=min_snr)
    target = DEFAULT_SNR[to] if min_snr is None else float(min_snr)
    original = as_model(model)
    outputs = [outputs] if isinstance(outputs, str) else outputs
    check_names(outputs or (), output_specs(original))
    trial = as_trial(original, feeds, state)
    meter = Meter(original, trial, outputs)
    meter.require_signal()
    pairs = trial.state
    with logged("No input is taken for state", InputError):
        pairs = pairs or find_state(original)
    converter = _converter(meter, to, pairs, unsigned is not False)
    extremes = Extremes(meter, pairs, target) if to == "float16" else None
    source, nodes = converter.source, converter.candidates

    failing: set[frozenset[str]] = set()  # kept nodes with which the model does not run

    with progress(f"Searching for a {to} model", None, " models") as bar:

        @functools.cache
        def measured(kept: frozenset[str], packed: frozenset[str]) -> float:
            bar.update()
            strict = math.inf
            if isinstance(converter, Int8):
                version = converter.build(kept, packed)
            elif (strict := meter.snr(converter.build(kept, strict=True))) < target:
                return strict
            else:
                version = converter.build(kept)
            found = meter.snr(version, runtime)
            if meter.failure:
                failing.add(kept)
            return min(strict, found)

        @functools.cache
        def at_extremes(kept: frozenset[str]) -> float:
            if extremes and isinstance(converter, Float16):
                return target + extremes.margin(converter.build(kept, strict=True))
            return math.inf

        def snr(kept: Collection[str], packed: Collection[str] = ()) -> float:
            found = measured(frozenset(kept), frozenset(packed))
            return found if found < target else min(found, at_extremes(frozenset(kept)))

        plain_snr, refusal = measured(frozenset(), frozenset()), meter.failure
        worst_feeds = meter.feeds_at(meter.worst_call)
        if extremes and snr([]) < target <= plain_snr:
            worst_feeds = extremes.worst_feeds
        kept: list[str] = []
        packed: list[str] = []
        notes: list[str] = []
        if snr([]) < target and snr(nodes) < target:
            problem = meter.failure or f"it reaches only {snr(nodes):.1f} dB"
            notes.append(f"No node was kept, since even with all of them in float32, {problem}")
        elif snr([]) < target:
            kept, packed, notes = _search(converter, snr, target)

    strict_snr = None
    if isinstance(converter, Int8):
        result = converter.build(kept, packed)
    else:
        result = converter.build(kept)
        strict_snr = meter.snr(converter.build(kept, strict=True))
    if refusal and kept:
        notes.append(f"With no node kept, {' '.join(str(refusal).split())[:300]}")
    if BRANCH in converter.unconverted.values():
        notes.append("A branch that your feeds do not take stays in float32. Feed it to shrink it.")
    is_converted = len(kept) - len(packed) < len(nodes)
    if not is_converted:
        notes.append("Every node had to be kept, so this is still a float32 model. Lower min_snr.")
    final_snr = meter.snr(result, runtime, exact=True)
    reasons = _reasons(source, to, kept, worst_feeds)
    for name in (name for name in kept if frozenset(kept) - {name} in failing):
        reasons[source.names[name]] = f"runtime: {runtime} fails on the model with this in {to}"
    return Shrunk(
        model=result,
        to=to,
        runtime=runtime,
        reached=is_converted and min(snr(kept, packed), final_snr) >= target,
        kept=list(reasons),
        reasons=reasons,
        packed=[source.names[name] for name in packed],
        unconverted={source.names[name]: why for name, why in converter.unconverted.items()},
        min_snr=target,
        snr=final_snr,
        plain_snr=plain_snr,
        strict_snr=strict_snr,
        sizes=(original.ByteSize(), result.ByteSize()),
        speedup=meter.speedup(original, result, runtime),
        notes=notes,
    )


def _converter(meter: Meter, to: str, state: Mapping[str, str], unsigned: bool) -> Float16 | Int8:
    opset, calls = default_opset(meter.original), meter.given.calls
    if to == "int8" and opset < 11:
        raise InputError(
            f"Dynamic quantization needs opset 11, and this model is at {opset}. "
            "Raise it with onnx.version_converter.convert_version(model, 11)."
        )
    source = Source(meter.original, {n for call in calls for n in call}, rearranged=to == "int8")
    converter: Float16 | Int8
    if to == "float16":
        step = max(len(calls) // TRACED_CALLS, 1) if meter.given.state else 1
        traced = [meter.feeds_at(index) for index in range(0, len(calls), step)]
        converter = Float16(source, unbounded_nodes(source, state, traced))
    else:
        converter = Int8(source, unsigned=unsigned)
    if not converter.candidates:
        kind = "can compute in float16" if to == "float16" else "has a float32 matrix of weights"
        reasons = [f" {source.names[n]!r}: {why}." for n, why in converter.unconverted.items()]
        raise InputError(
            f"No node of this model {kind}, so there is nothing to convert.{''.join(reasons[:1])}"
        )
    return converter


def _search(
    converter: Float16 | Int8, snr: Callable[..., float], target: float
) -> tuple[list[str], list[str], list[str]]:
    """The nodes to keep, those of them whose weights can be int8 all the same, and notes."""
    ranked = by_harm(converter.candidates, snr)
    # A large model is slow to try. Counting bytes, not seconds, gives every machine one result.
    tries = max(14, min(120, 400_000_000 // converter.source.whole.ByteSize()))
    search = functools.partial(fewest_in_time, tries=tries)
    whole: list[str] = []
    if isinstance(converter, Int8) and snr(ranked[:FEW]) < target:
        # The loss is spread out, and keeping many nodes' weights would keep most of the file.
        def has_room(some: list[str]) -> bool:  # 1 dB is left for the integer arithmetic
            return snr(ranked, set(ranked).difference(some)) >= target + 1

        whole, _ = search(ranked, has_room)
        rest = [name for name in ranked if name not in whole]
        packed, finished = search(rest, lambda some: snr(whole + some, some) >= target)
    else:
        packed = []
        whole, finished = search(ranked, lambda some: snr(some) >= target)
    kept = [name for name in ranked if name in whole or name in packed]
    unfinished = "The loss is spread over many nodes, and the search stopped early. Fewer may do."
    return kept, packed, [] if finished else [unfinished]


def _reasons(source: Source, to: str, kept: list[str], feeds: Arrays) -> dict[str, str]:
    """`feeds` are those of the call that plain conversion harmed most."""
    if not kept:
        return {}
    nodes = [source.nodes[name] for name in kept]
    ends = [(*n.input, *n.output) if to == "float16" else n.input[:2] for n in nodes]
    names = {name for some in ends for name in some if source.is_float(name)}
    stored = {name: source.array(name) for name in names & source.weights.keys()}
    with Tracer(source.whole) as tracer:
        values = feeds | tracer.trace(feeds, names - stored.keys()).kept
    seen = {name: values[name] for name in names & values.keys() - stored.keys()}
    explain = float16_reasons if to == "float16" else int8_reasons
    return {source.names[node.name]: next(explain(node, stored, seen)) for node in nodes}

"""Convert a model, measure it, and keep in float32 the nodes that the target needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from audionnx.core.errors import InputError
from audionnx.core.model import ModelLike, as_model
from audionnx.core.nodes import default_opset
from audionnx.core.report import Block, Field, Report, Table, progress
from audionnx.core.runtimes import check_runtime
from audionnx.core.signature import check_names, output_specs
from audionnx.core.state import ManyFeeds, as_trial
from audionnx.tools.precision.half import Float16
from audionnx.tools.precision.integer import Int8
from audionnx.tools.precision.measure import Meter, decibels
from audionnx.tools.precision.reasons import reasons_for
from audionnx.tools.precision.search import Search
from audionnx.tools.precision.source import Source
from audionnx.tools.precision.unbounded import BRANCH, unbounded_nodes
from audionnx.verify.agreement import Tolerance
from audionnx.verify.verdict import Verdict

ROWS = 12
DEFAULT_SNR = {"float16": 45.0, "int8": 30.0}
TRACED_CALLS = 8  # about this many are followed, to see which branches they take


@dataclass(frozen=True)
class Shrunk(Report):
    """A converted model, the nodes that still compute in float32, and what was measured.

    `reasons` says why each of `kept` was kept, and `packed` are those whose weights are stored in
    int8 all the same. `unconverted` are nodes with no safe float16 form. `snr` is that of the worst
    output of `model`, and `plain_snr` that with nothing kept. `strict_snr` is with every result
    rounded to float16, as on a GPU. `sizes` are bytes before and after. `speedup` is the float32
    model's time over this one's. `reached` is false if the target is missed, or nothing is
    converted, and `check` is the verdict in full.
    """

    model: onnx.ModelProto = field(repr=False)
    to: str
    runtime: str
    check: Verdict
    reasons: dict[str, str]
    packed: list[str]
    unconverted: dict[str, str]
    min_snr: float
    plain_snr: float
    strict_snr: float | None
    sizes: tuple[int, int]
    speedup: float | None
    notes: list[str]

    @property
    def reached(self) -> bool:
        return self.check.matches

    @property
    def kept(self) -> list[str]:
        return list(self.reasons)

    @property
    def snr(self) -> float:
        return decibels(self.check)

    def blocks(self) -> Iterator[Block]:
        target = f"{self.min_snr:g} dB in {self.to}"
        yield Field("Result", f"reaches {target}" if self.reached else f"{target} is out of reach")
        agreement = f"{self.snr:.1f} dB in {self.runtime}, on your feeds"
        if self.strict_snr is not None:
            agreement += f"; {self.strict_snr:.1f} dB with every result rounded to float16"
        if self.kept:
            agreement += f". With no node kept: {self.plain_snr:.1f} dB"
        yield Field("Agreement", agreement)
        before, after = self.sizes
        scale, unit = (1e3, "kB") if before >= 1e4 else (1, "bytes")
        sizes = f"{before / scale:,.0f} {unit} to {after / scale:,.0f} {unit}"
        sizes += f" ({after / before:.0%})"
        yield Field("Size", f"{sizes}, which is no smaller" if after >= 0.995 * before else sizes)
        if self.speedup is not None:
            slower = ", which is slower" if self.speedup < 0.95 else ""
            yield Field("Speed", f"{self.speedup:.2f} times float32's on one thread here{slower}")
        if self.kept:
            rows = [
                (name, "int8" if name in self.packed else "float32", self.reasons[name])
                for name in self.kept
            ]
            yield Table(["kept in float32", "weights", "why"], rows[:ROWS])
            if len(rows) > ROWS:
                yield f"`reasons` holds {len(rows) - ROWS} more."
        else:
            yield Field("Kept in float32", "nothing")
        if self.unconverted:
            yield Field("Never converted", f"{len(self.unconverted)} nodes, in `unconverted`")
        yield from (Field("Note", note) for note in self.notes)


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
    """A float16 or int8 copy of a model, with the fewest nodes left in float32. Notebook 20.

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
        >>> model = ax.parse_model('''g (float[N] x) => (float[N] y) {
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
    meter = Meter(original, as_trial(original, feeds, state), outputs, target)
    converter = _converter(meter, to, unsigned is not False)
    source, nodes = converter.source, converter.candidates
    kept: list[str] = []
    packed: list[str] = []
    notes = []
    with progress(f"Searching for a {to} model", None, " models") as bar:
        search = Search(converter, meter, runtime, bar.update)
        score, plain = search.score([]), search.on_feeds[frozenset()]
        worst_feeds = meter.worst_feeds(plain)
        if search.extremes and score < target and plain.matches:
            worst_feeds = search.extremes.worst_feeds
        if score < target and search.score(nodes) < target:
            problem = search.failure(nodes) or f"it reaches only {search.score(nodes):.1f} dB"
            notes.append(f"No node was kept, since even with all of them in float32, {problem}")
        elif score < target:
            kept, packed = search.nodes_to_keep()
            score = search.score(kept, packed)

    if isinstance(converter, Int8):
        result, strict_snr = converter.build(kept, packed), None
    else:
        result = converter.build(kept)
        strict_snr = decibels(meter.check(converter.build(kept, strict=True)))
    if search.stopped_early:
        notes.append(
            "The loss is spread over many nodes, and the search stopped early. Fewer may do."
        )
    if kept and (refusal := search.failure([])):
        notes.append(f"With no node kept, {' '.join(str(refusal).split())[:300]}")
    if BRANCH in converter.unconverted.values():
        notes.append("A branch that your feeds do not take stays in float32. Feed it to shrink it.")
    check = meter.check(result, runtime, whole=True)
    if check.matches and score < target:
        reason = "It misses the target with every result rounded, on silence or at full scale."
        check = replace(check, verdict="differs", reason=reason)
    if len(kept) - len(packed) == len(nodes):
        notes.append("Every node had to be kept, so this is still a float32 model. Lower min_snr.")
        check = replace(check, verdict="fails", reason=notes[-1])
    reasons = reasons_for(source, to, kept, worst_feeds)
    for name in kept:
        if search.failure({*kept} - {name}):
            reasons[source.names[name]] = f"runtime: {runtime} fails on the model with this in {to}"
    return Shrunk(
        model=result,
        to=to,
        runtime=runtime,
        check=check,
        reasons=reasons,
        packed=[source.names[name] for name in packed],
        unconverted={source.names[name]: why for name, why in converter.unconverted.items()},
        min_snr=target,
        plain_snr=decibels(plain),
        strict_snr=strict_snr,
        sizes=(original.ByteSize(), result.ByteSize()),
        speedup=meter.speedup(result, runtime),
        notes=notes,
    )


def _converter(meter: Meter, to: str, unsigned: bool) -> Float16 | Int8:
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
        converter = Float16(source, unbounded_nodes(source, meter.state, traced))
    else:
        converter = Int8(source, unsigned=unsigned)
    if not converter.candidates:
        kind = "can compute in float16" if to == "float16" else "has a float32 matrix of weights"
        reasons = [f" {source.names[n]!r}: {why}." for n, why in converter.unconverted.items()]
        raise InputError(
            f"No node of this model {kind}, so there is nothing to convert.{''.join(reasons[:1])}"
        )
    return converter

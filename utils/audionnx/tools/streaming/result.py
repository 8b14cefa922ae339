"""A streaming model, with what is needed to drive it."""

from collections.abc import Iterator

import onnx

from audionnx.core.find_state import find_state
from audionnx.core.model import ModelLike, as_model
from audionnx.core.report import Block, Field, Report, Table
from audionnx.core.runtimes import Options
from audionnx.core.signature import input_specs
from audionnx.tools.streaming.check import require_same_as_onnx_runtime
from audionnx.tools.streaming.layout import Layout
from audionnx.tools.streaming.pieces import PieceStream, zeros_of
from audionnx.verify.verdict import Verdict


class StreamingModel(Report):
    """What `make_streaming` returns. Given a file that it wrote, this reads the same from there.

    `model` is an ordinary ONNX model, `state` is `{input: output}`, and `delay` is
    `{output: steps to drop}`. `verdict` says how it was checked, and `assumed` what was guessed.

    Args:
        model: A path or an `onnx.ModelProto` that `make_streaming` made.

    Example:
        >>> import audionnx as ax
        >>> offline = ax.parse_model("g (float[T] x) => (float[T] y)"
        ...                          "<int64 t = {0}> { y = CumSum(x, t) }")
        >>> saved = ax.make_streaming(offline, chunk=2).model
        >>> ax.StreamingModel(saved).stream().push({"x": [1, 2, 3, 4, 5]})["y"].tolist()
        [1.0, 3.0, 6.0, 10.0]
    """

    def __init__(self, model: ModelLike) -> None:
        self.model: onnx.ModelProto = as_model(model)
        self.layout = Layout.read(self.model)
        self.state: dict[str, str] = find_state(self.model)
        self.delay: dict[str, int] = dict(self.layout.delay)
        self.verdict: Verdict | None = None
        self.assumed: list[str] = []
        self._tried = {"onnxruntime"}

    def stream(self, runtime: str = "onnxruntime", options: Options | None = None) -> PieceStream:
        """A new stream with `push` and `flush`, on one thread unless `options` say otherwise.

        It stands on `Stream`, which cures or refuses what a runtime is known to get wrong. Another
        runtime must also give what ONNX Runtime gives on some noise.
        """
        stream = PieceStream(self.model, self.state, self.layout, runtime, options)
        if runtime not in self._tried:
            require_same_as_onnx_runtime(self.model, self.state, self.layout, runtime)
            self._tried.add(runtime)
        return stream

    def blocks(self) -> Iterator[Block]:
        layout, specs = self.layout, input_specs(self.model)
        rows = [[name, "in", t.axis, t.steps, ""] for name, t in layout.inputs.items()]
        rows += [
            [name, "out", t.axis, t.steps, self.delay[name]] for name, t in layout.outputs.items()
        ]
        yield Table(["Name", "Side", "Time axis", "Steps a call", "Delay"], rows)
        size = sum(zeros_of(specs[name]).nbytes for name in self.state)
        yield Field("State", f"{size:,} bytes in {len(self.state)} of the inputs, zeros at first")
        if layout.valid:
            yield Field("End", f"feed {layout.valid!r} the number of real steps in each chunk")
        if len(layout.remainders) < layout.period:
            rests = " or ".join(map(str, layout.remainders[:8])) + " ..." * (
                len(layout.remainders) > 8
            )
            yield Field("Lengths", f"the offline model takes {rests} modulo {layout.period}")
        if self.verdict:
            yield Field("Matches the offline model on", "; ".join(self.verdict.checked_on))
        for assumption in self.assumed:
            yield Field("Assumed", assumption)

"""What a caller must know to drive a streaming model. It is stored in the file's metadata."""

from dataclasses import asdict, dataclass

import onnx

from audionnx.core.errors import InputError, logged
from audionnx.core.marks import STREAMING, read_mark, write_mark


@dataclass(frozen=True)
class Track:
    """An input or output that runs along time, with `steps` in each call.

    For `n` steps of the first input, its offline length is `n // chunk * steps`, plus the `extra`
    of the last pair `[rest, extra]` in `ends` whose `rest` is at most `n % chunk`, plus
    `slope` for each step beyond that `rest`.
    """

    axis: int
    steps: int
    ends: list[list[int]]
    slope: int = 0

    def length(self, count: int, chunk: int) -> int:
        calls, left_over = divmod(count, chunk)
        rest, extra = [pair for pair in self.ends if pair[0] <= left_over][-1]
        return max(calls * self.steps + extra + self.slope * (left_over - rest), 0)


@dataclass(frozen=True)
class Layout:
    """The offline model takes `n` steps if `n % period` is among `remainders`.

    It treats a recording of fewer than `shortest` steps in another way than the stream would.
    """

    chunk: int
    valid: str | None
    delay: dict[str, int]
    inputs: dict[str, Track]
    outputs: dict[str, Track]
    period: int
    remainders: list[int]
    shortest: int = 0

    def next_length(self, count: int) -> int:
        """The shortest length from `count` on that the offline model takes."""
        return count + min((rest - count) % self.period for rest in self.remainders)

    def write(self, model: onnx.ModelProto) -> None:
        write_mark(model, STREAMING, **asdict(self))

    @classmethod
    def read(cls, model: onnx.ModelProto) -> "Layout":
        mark = read_mark(model, STREAMING)
        with logged("The metadata on streaming is unusable", KeyError, TypeError, AttributeError):
            del mark["version"]
            for side in ("inputs", "outputs"):
                mark[side] = {name: Track(**track) for name, track in mark[side].items()}
            return cls(**mark)
        raise InputError(
            f"This model has no usable {STREAMING!r} in its metadata.",
            advice="Make it with make_streaming, or drive it with Stream.",
        )

"""What `shrink` hands back."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx

from audionnx.core.report import Block, Field, Report, Table

ROWS = 12


@dataclass(frozen=True)
class Shrunk(Report):
    """A converted model, the nodes that still compute in float32, and what was measured.

    `reasons` says why each of `kept` was kept, and `packed` are those whose weights are stored in
    int8 all the same. `unconverted` are nodes with no safe float16 form. `snr` is that of the worst
    output of `model`, and `plain_snr` that with nothing kept. `strict_snr` is with every result
    rounded to float16, as on a GPU. `sizes` are bytes before and after. `speedup` is the float32
    model's time over this one's. `reached` is false if the target is missed, or nothing is
    converted.
    """

    model: onnx.ModelProto = field(repr=False)
    to: str
    runtime: str
    reached: bool
    kept: list[str]
    reasons: dict[str, str]
    packed: list[str]
    unconverted: dict[str, str]
    min_snr: float
    snr: float
    plain_snr: float
    strict_snr: float | None
    sizes: tuple[int, int]
    speedup: float | None
    notes: list[str]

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

"""Build the new graph, keeping track of which tensor and column holds each id."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.graph.builder import Builder

ZERO = 0  # the id of padding


@dataclass(frozen=True)
class Rows:
    """A value whose numbers come chunk after chunk. `shape` is its shape, with -1 for the axis
    that grows with the chunks; None if it is not known."""

    value: ir.Value
    shape: tuple[int, ...] | None = None

    def reshaped(self, op: Builder, shape: Sequence[int]) -> ir.Value:
        return self.value if self.shape == tuple(shape) else op.Reshape(self.value, list(shape))


class Store:
    """Where each id lives. `take` then fetches any arrangement of ids with as few nodes as it can,
    so a chain of moving operators costs one Gather at most, and often nothing."""

    def __init__(self, op: Builder, count: int, *, is_long: bool = False) -> None:
        """`is_long` says that tensors will hold many chunks, not one."""
        self.op, self._is_long = op, is_long
        self.scattered = 0  # how many numbers a chunk are gathered almost one by one
        self._tensors: list[tuple[Rows, int]] = []
        self._tensor_of = np.full(count, -1, np.int32)
        self._column_of = np.zeros(count, np.int32)

    def place(self, ids: np.ndarray, rows: Rows) -> None:
        """Record that each chunk of `rows` holds `ids`, in that order."""
        self._tensor_of[ids.ravel()] = len(self._tensors)
        self._column_of[ids.ravel()] = np.arange(ids.size)
        self._tensors.append((rows, ids.size))

    def holds(self, ids: np.ndarray) -> np.ndarray:
        return (self._tensor_of[ids] >= 0) | (ids == ZERO)

    def stored_order(self, ids: np.ndarray) -> np.ndarray:
        """The order of `ids.ravel()` in which they are cheapest to take."""
        return np.lexsort((self._column_of[ids.ravel()], self._tensor_of[ids.ravel()]))

    def take(self, ids: np.ndarray, shape: Sequence[int] | None = None) -> ir.Value:
        """A value that holds `ids` for each chunk, shaped `[chunks, *ids.shape]` or `shape`."""
        return self.rows(ids).reshaped(self.op, (-1, *ids.shape) if shape is None else shape)

    def rows(self, ids: np.ndarray) -> Rows:
        """The same, in whatever shape comes cheapest."""
        flat = ids.ravel()
        real = flat != ZERO
        if not real.any():
            raise InputError("A tensor holds only padding. Replace it with a constant.")
        pool, width, columns = self._pool(flat[real])
        positions = np.zeros(flat.size, np.int64)
        positions[real] = columns
        if real.all() and np.array_equal(positions, positions[0] + np.arange(flat.size)):
            return self._columns(pool, width, int(positions[0]), flat.size)
        # Gather copies whole blocks quickly, so find the largest block that the runs allow.
        continues = np.where(real[1:], np.diff(positions) == 1, True) & (real[1:] == real[:-1])
        starts = np.flatnonzero(np.r_[True, ~continues])
        block = int(np.gcd.reduce(np.r_[starts, positions[starts], width, flat.size]))
        if block < 4:
            self.scattered += flat.size
        if block < 4 and self._is_long:
            # Turned on its side, each single number is a block as long as the call.
            table = self.op.Transpose(pool.reshaped(self.op, (-1, width)), perm=[1, 0])
            if not real.all():
                table, positions[~real] = self.op.Pad(table, [0, 0, 1, 0]), width
            table = self.op.Gather(table, positions, axis=0)
            return Rows(self.op.Transpose(table, perm=[1, 0]), (-1, flat.size))
        blocks = pool.reshaped(self.op, (-1, width // block, block))
        if not real.all():
            blocks = self.op.Pad(blocks, [0, 0, 0, 0, 1, 0])
            positions[~real] = width
        gathered = self.op.Gather(blocks, positions[::block] // block, axis=1)
        return Rows(gathered, (-1, flat.size // block, block))

    def _pool(self, ids: np.ndarray) -> tuple[Rows, int, np.ndarray]:
        """One value that holds all of `ids`, its width, and the column of each."""
        tensor_of, columns = self._tensor_of[ids], self._column_of[ids].astype(np.int64)
        used, first_seen = np.unique(tensor_of, return_index=True)
        if len(used) == 1:
            return (*self._tensors[used[0]], columns)
        parts, width = [], 0
        for index in used[np.argsort(first_seen)]:
            mine = tensor_of == index
            start, size = int(columns[mine].min()), int(np.ptp(columns[mine])) + 1
            part = self._columns(*self._tensors[index], start, size)
            parts.append(part.reshaped(self.op, (-1, size)))
            columns[mine] += width - start
            width += size
        return Rows(self.op.Concat(*parts, axis=1), (-1, width)), width, columns

    def _columns(self, rows: Rows, width: int, start: int, size: int) -> Rows:
        if size == width:
            return rows
        table = rows.reshaped(self.op, (-1, width))
        return Rows(self.op.Slice(table, [start], [start + size], [1]), (-1, size))

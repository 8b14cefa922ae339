"""Record runs node by node in a child process, and walk back through what was recorded."""

import collections
import logging
import re
from collections.abc import Callable, Collection, Iterable
from typing import Self

import onnx

from audionnx.core.errors import RuntimeFailure
from audionnx.core.nodes import all_nodes, node_name
from audionnx.core.session import TIMEOUT_SECONDS, Session
from audionnx.core.signature import Arrays
from audionnx.graph.edit import inlined
from audionnx.verify.trace import Step, Trace, Value

logger = logging.getLogger(__name__)

STEPPER = "audionnx.verify.stepper:Stepper"
SPECIFICATION = "audionnx.verify.specification:Specification"
MAX_CRASHES = 4


class Tracer:
    """Records runs of one model. Use it in a `with` block."""

    def __init__(self, model: onnx.ModelProto, timeout: float = TIMEOUT_SECONDS) -> None:
        self.model = inlined(model)
        self.nodes = list(all_nodes(self.model))
        self.names = list(map(node_name, self.nodes))
        if model.functions:  # the inliner numbers its copies
            own = set(map(node_name, all_nodes(model)))
            self.names = [n if n in own else re.sub(r"__\d+$", "", n) for n in self.names]
        self._session = Session(self.model, timeout=timeout, adapter=STEPPER)

    def trace(self, feeds: Arrays, keep: Collection[str] = ()) -> Trace:
        """One run. The arrays of the values named in `keep` are kept whole."""
        trace = self._record(feeds, list(keep))
        for step in trace.steps:
            step.node, step.name = self.nodes[step.index], self.names[step.index]
        return trace

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record(self, feeds: Arrays, keep: list[str]) -> Trace:
        """A node that kills the process is stepped over on the next try."""
        fatal: dict[int, str] = {}
        while len(fatal) < MAX_CRASHES:
            try:
                return self._session.call("trace", feeds, keep, fatal)
            except RuntimeFailure as failure:
                last = re.findall(r"^@(\d+)\r?$", self._session.printed(), re.MULTILINE)[-1:]
                self.close()
                if failure.kind == "error" or not last:
                    logger.debug("The run could not be followed: %s", failure)
                    break
                if failure.kind == "timeout":
                    return Trace([Step(int(last[0]), [], problem="endless", error="It was busy.")])
                fatal[int(last[0])] = failure.message.splitlines()[0]
        return Trace()


def ancestry(
    starts: Iterable[Value | None], through: Callable[[Value], bool] = lambda value: True
) -> dict[Value, Value | None]:
    """Everything that `starts` depend on, nearest first, each with the value that it led to."""
    found: dict[Value, Value | None] = {value: None for value in starts if value}
    pending = collections.deque(found)
    while pending:
        value = pending.popleft()
        for parent in value.parents if through(value) else ():
            if parent not in found:
                found[parent] = value
                pending.append(parent)
    return found


def path_to(end: Value, found: dict[Value, Value | None]) -> list[Value]:
    """The shortest way back through an `ancestry`, from one of its starts to `end`."""
    path = [end]
    while child := found[path[-1]]:
        path.append(child)
    return path[::-1]

"""Each node's inputs and outputs in one call, for porting an operator at a time."""

import collections
from dataclasses import dataclass

import numpy as np

from audionnx.core.errors import InputError
from audionnx.core.signature import Arrays
from audionnx.verify.trace import SMALL
from audionnx.verify.tracer import Tracer


@dataclass(frozen=True)
class NodeCall:
    """`inputs` and `outputs` are names, with "" for one that is left out."""

    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]


def record_nodes(tracer: Tracer, feeds: Arrays) -> tuple[list[NodeCall], Arrays]:
    """The nodes in the order that they finish, and their values by name, without the weights.

    A node inside a loop has a value for each turn, so the loop is recorded as one node.
    """
    names = {name for node in tracer.nodes for name in (*node.input, *node.output)}
    trace = tracer.trace(feeds, names)
    if not trace.complete:
        raise InputError("The model cannot be run node by node. Record it without nodes=.")
    steps = [step for step in trace.steps if step.outputs]  # entering a subgraph makes nothing
    visits = collections.Counter(step.index for step in steps)
    nodes, values = [], {}
    for step in steps:
        if step.op == "Constant" or visits[step.index] > 1:
            continue
        nodes.append(NodeCall(step.name, step.op, [*step.node.input], [*step.node.output]))
        for value in filter(None, (*step.inputs, *step.outputs)):
            array = step.arrays.get(value.name)
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                continue
            if not value.constant or array.size <= SMALL:
                values[value.name] = array
    return nodes, values

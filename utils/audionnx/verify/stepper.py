"""Run a graph one node at a time on ONNX Runtime's own kernels, and record what happens.

A runtime that fails returns nothing, and cannot return a value from inside a subgraph at all.
Here If, Loop and Scan are ordinary Python, and a failure costs only the nodes that depend on it.
"""

import itertools
import os
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from audionnx.core.nodes import RANDOM, all_nodes, attribute, in_order, operator, reads, subgraphs
from audionnx.core.runtimes import Job, StageListener
from audionnx.verify.trace import Step, Trace, Value

MAX_STEPS = 30_000

Held = tuple[Value, Any]  # a record, and the array that it describes
Scope = ChainMap[str, Held]
Kernel = Callable[[list[Any]], list[Any]]


class _Plan:
    """What is worked out once for a graph: its weights, an order, and when each value can go."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.weights: dict[str, Held] = {}
        for tensor in graph.initializer:
            array = numpy_helper.to_array(tensor)
            self.weights[tensor.name] = Value.of(tensor.name, array, constant=True), array
        self.nodes = [(node, reads(node)) for node in in_order(graph.node)]
        computed = {name for node in graph.node for name in node.output}
        self.last_reader = {n: node for node, names in self.nodes for n in names if n in computed}
        for output in graph.output:
            self.last_reader.pop(output.name, None)


class Stepper:
    """A `Tracer`'s session. It lives in a child process."""

    version: str = ort.__version__
    device = "CPU"

    def __init__(self, job: Job, entering: StageListener) -> None:
        self.model = onnx.load(job.path)
        self._nodes = list(all_nodes(self.model))  # held, so that each keeps its identity
        self._index = {id(node): index for index, node in enumerate(self._nodes)}
        self._plans: dict[int, _Plan] = {}
        self._kernels: dict[object, Kernel] = {}

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        trace = self.trace(feeds)
        if failed := [step for step in trace.steps if step.problem]:
            raise RuntimeError(failed[0].error)
        return trace.outputs

    def trace(
        self,
        feeds: Mapping[str, np.ndarray],
        keep: Collection[str] = (),
        fatal: Mapping[int, str] = {},
    ) -> Trace:
        """Record a run. Values named in `keep` are kept whole, and nodes in `fatal` are known to
        kill the process."""
        self._trace, self._keep, self._fatal = Trace(), set(keep), fatal
        graph = self.model.graph
        given = {name: (Value.of(name, array), array) for name, array in feeds.items()}
        results = self._run_graph(graph, ChainMap(), given)
        for output, held in zip(graph.output, results, strict=True):
            if held:
                self._trace.results[output.name], self._trace.outputs[output.name] = held
        self._trace.complete = all(results)
        return self._trace

    def _run_graph(
        self, graph: onnx.GraphProto, outer: Scope, given: Mapping[str, Held]
    ) -> list[Any]:
        if id(graph) not in self._plans:
            self._plans[id(graph)] = _Plan(graph)
        plan = self._plans[id(graph)]
        scope = outer.new_child({**plan.weights, **given})
        for node, names in plan.nodes:
            if all(name in scope for name in names):
                self._run_node(node, names, scope)
            for name in names:
                if plan.last_reader.get(name) is node:
                    scope.maps[0].pop(name, None)
        return [scope.get(output.name) for output in graph.output]

    def _run_node(self, node: onnx.NodeProto, names: list[str], scope: Scope) -> None:
        step = Step(self._index[id(node)], [scope[n][0] if n else None for n in node.input])
        self._trace.steps.append(step)
        if operator(node) == "If":
            self._branch(node, step, scope)
        elif operator(node) in ("Loop", "Scan"):
            self._repeat(node, step, scope)
        else:
            self._compute(node, step, names, scope)
        for name in self._keep.intersection([*names, *node.output]):
            if name in scope:
                step.arrays[name] = scope[name][1]

    def _compute(self, node: onnx.NodeProto, step: Step, names: list[str], scope: Scope) -> None:
        if step.index in self._fatal:
            step.problem, step.error = "crash", self._fatal[step.index]
            return
        kernel = None
        try:
            if operator(node) == "Constant" and node.attribute[0].name == "value":
                results = [numpy_helper.to_array(node.attribute[0].t)]
            else:
                os.write(2, b"\n@%d\n" % step.index)  # all that is left after a crash
                kernel = self._kernel(node, step.index, {name: scope[name][0] for name in names})
                results = kernel([scope[name][1] for name in names])
        except Exception as error:
            is_ours = kernel is None or "numpy" in str(error).lower()  # bfloat16, for one
            step.problem, step.error = "unsupported" if is_ours else "error", str(error)
            return
        constant = all(scope[name][0].constant for name in names) and operator(node) not in RANDOM
        for name, result in zip(filter(None, node.output), results, strict=True):
            value = Value.of(name, result, step=step, constant=constant)
            if isinstance(result, list) and not result:
                value.dtype = _empty_sequence_type(node, step)
            step.outputs.append(value)
            scope[name] = value, result

    def _kernel(self, node: onnx.NodeProto, index: int, values: dict[str, Value]) -> Kernel:
        """What computes this node alone. Nodes that differ only in their names share one."""
        alone = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        if operator(node) in RANDOM and attribute(node, "seed") is None:
            alone.attribute.append(helper.make_attribute("seed", float(index)))  # traces repeat
        ports = {n: n if any(subgraphs(node)) else f"in{i}" for i, n in enumerate(values)}
        alone.input.extend(name and ports[name] for name in node.input)
        alone.output.extend(name and f"out{i}" for i, name in enumerate(node.output))
        key = (alone.SerializeToString(), *(value.dtype for value in values.values()))
        if key not in self._kernels:
            self._kernels[key] = self.make_kernel(alone, {ports[n]: v for n, v in values.items()})
        return self._kernels[key]

    def make_kernel(self, node: onnx.NodeProto, inputs: dict[str, Value]) -> Kernel:
        declared = [_declare(name, value) for name, value in inputs.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "step", declared, outputs)
        # An import that the node does not use must not stop it.
        opsets = [o for o in self.model.opset_import if o.domain in ("", "ai.onnx", node.domain)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        settings = ort.SessionOptions()
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False
        session = ort.InferenceSession(
            model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
        )
        return lambda arrays: session.run(None, dict(zip(inputs, arrays, strict=True)))

    def _branch(self, node: onnx.NodeProto, step: Step, scope: Scope) -> None:
        condition = scope[node.input[0]][1]
        if condition.size != 1:
            step.problem, step.error = "error", "The condition of an If must be one value."
            return
        branch = attribute(node, "then_branch" if condition.item() else "else_branch")
        self._leave(node, step, scope, self._run_graph(branch, scope, {}))

    def _repeat(self, node: onnx.NodeProto, step: Step, scope: Scope) -> None:
        body, is_loop = attribute(node, "body"), node.op_type == "Loop"
        held: list[Any] = [scope[name] if name else None for name in node.input]
        if is_loop:
            count = held[0][1].item() if held[0] else None
            always = np.array(True)
            carried = [held[1] or (Value.of("condition", always, constant=True), always), *held[2:]]
            scanned = []
        else:
            split = len(held) - attribute(node, "num_scan_inputs")
            carried = held[:split]
            scanned = [
                np.moveaxis(array, axis, 0)[::direction]
                for (_, array), (axis, direction) in zip(
                    held[split:], _scan_layout(node, "input"), strict=False
                )
            ]
            count = len(scanned[0])
            if any(len(array) != count for array in scanned):
                step.problem, step.error = "error", "The scanned inputs differ in length."
                return
        names, rows = [value.name for value in body.input], []
        for turn in itertools.count():
            if (count is not None and turn >= count) or (is_loop and not carried[0][1].all()):
                break
            if len(self._trace.steps) + turn > MAX_STEPS:
                step.problem, step.error = "endless", f"It had not ended after {turn:,} turns."
                return
            fresh = [np.array(turn, np.int64)] if is_loop else [np.array(a[turn]) for a in scanned]
            new = [(Value.of("", array, step=step), array) for array in fresh]
            given = dict(zip(names, new + carried if is_loop else carried + new, strict=True))
            results = self._run_graph(body, scope, given)
            if not all(results):
                return
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        stacks = []
        outputs = enumerate(body.output[len(carried) :])
        for (column, declared), (axis, direction) in zip(
            outputs, _scan_layout(node, "output"), strict=False
        ):
            parts = [row[column] for row in rows][::direction]
            if len({array.shape for _, array in parts}) > 1:
                step.problem, step.error = "error", f"{declared.name} changes shape between turns."
                return
            dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type or 1)
            whole = np.stack([array for _, array in parts], axis) if parts else np.zeros(0, dtype)
            telling = min((value for value, _ in parts), key=lambda v: v.finite, default=None)
            stacks.append((telling, whole))
        self._leave(node, step, scope, carried[is_loop:] + stacks)

    def _leave(self, node: onnx.NodeProto, entry: Step, scope: Scope, results: list[Any]) -> None:
        """Hand a subgraph's results out, in a step of their own so that causes come first."""
        if all(results):
            step = Step(entry.index, entry.inputs, arrays=entry.arrays)
            self._trace.steps.append(step)
            for name, (source, array) in zip(node.output, results, strict=False):
                value = Value.of(name, array, step=step, source=source)
                value.dtype = source.dtype if source else value.dtype
                step.outputs.append(value)
                scope[name] = value, array


def _empty_sequence_type(node: onnx.NodeProto, step: Step) -> str:
    """An empty list does not say what it would hold."""
    if source := step.input(0):
        return f"sequence of {source.dtype.removeprefix('sequence of ')}"
    return f"sequence of {helper.tensor_dtype_to_np_dtype(attribute(node, 'dtype', 1)).name}"


def _scan_layout(node: onnx.NodeProto, side: str) -> Any:
    """The axis and the direction (1 or -1) of each scanned input or output."""
    axes = attribute(node, f"scan_{side}_axes") or itertools.repeat(0)
    backwards = attribute(node, f"scan_{side}_directions") or itertools.repeat(0)
    return zip(axes, (-1 if flag else 1 for flag in backwards), strict=False)


def _declare(name: str, value: Value) -> onnx.ValueInfoProto:
    dtype = value.dtype.removeprefix("sequence of ")
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    if dtype == value.dtype:
        return helper.make_tensor_value_info(name, element, None)
    return helper.make_tensor_sequence_value_info(name, element, None)

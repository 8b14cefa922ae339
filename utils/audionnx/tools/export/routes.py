"""The ways to write a file. Each runs in a child process, and returns the file and what it did."""

import io
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from onnx import helper

from audionnx.core.marks import mark_state
from audionnx.core.nodes import all_nodes, graphs, reads
from audionnx.tools.export.branches import Trace, joined, needed
from audionnx.tools.export.child import Failed
from audionnx.tools.export.patches import WORDS, Patches, convolved, gru_cell, lfilter_as
from audionnx.tools.export.runner import Runner, zeros
from audionnx.tools.export.subject import Subject
from audionnx.tools.export.survey import Probe, Survey
from audionnx.tools.export.watch import Site, Watch

OPSET = 18
Written = tuple[onnx.ModelProto, list[str]]


def write(route: Callable[["Exporter"], Written], subject: Subject, survey: Survey) -> Written:
    exporter = Exporter(subject, survey)
    try:
        model, applied = route(exporter)
    except Failed:
        raise
    except Exception as error:
        raise Failed(_in_short(error, exporter.runner.watch)) from error
    return exporter.finished(model), applied


class Exporter:
    def __init__(self, subject: Subject, survey: Survey) -> None:
        self.subject, self.survey, self.runner = subject, survey, Runner(subject, survey.state)
        self.runner.outputs, self.start = survey.outputs, zeros(survey.state)
        self.inputs = [*subject.slots, *self.start]
        self.outputs = [*survey.outputs, *(f"next_{name}" for name in self.start)]
        self.dynamic: dict[str, dict[int, str]] = {name: {} for name in self.inputs}
        for axes in subject.axes:
            for name, axis in axes:
                self.dynamic[name][axis] = "{}_axis{}".format(*axes[0])
        for state in survey.state:
            for name, growing in state.growing.items():
                self.dynamic[name] = {axis: f"{name}_axis{axis}" for axis in growing}
        # Both exporters take a size of 1 for a special case.
        self.example = min(
            subject.examples,
            key=lambda e: (
                sum(x.shape.count(1) for x in e.values()),
                sum(x.size for x in e.values()),
            ),
        )

    def trace(
        self,
        patched: bool = False,
        probe: Probe | None = None,
        conditions: Sequence[tuple[Site, int]] = (),
    ) -> Written:
        feeds = self.example
        if probe:
            feeds = {name: probe.trial.calls[0][name] for name in self.subject.slots}
        runner, kept = self.runner, tuple(self.survey.kept)
        if kept:  # a first run finds the files in which int and float have to change
            runner.watch, runner.patches, runner.conditions = Watch(()), None, []
            with lfilter_as(convolved):
                runner.traced(feeds)
        runner.watch, runner.conditions = Watch(kept), list(conditions)
        runner.patches = Patches() if patched else None
        target = runner.traced(feeds) if runner.has_scripts else runner
        model = self._by_torchscript(target, runner.inputs(feeds))
        used = runner.patches.used if runner.patches else set()
        if patched and not used and not probe:
            raise Failed()  # it is the file that the plain trace gave
        applied = ["Exported by tracing (dynamo=False)."]
        applied += [words for key, words in WORDS.items() if key in used]
        return model, applied + [
            f"A Python number is a constant in a trace, so the one in {site} was kept as a tensor."
            for site in kept
        ]

    def trace_every_path(self) -> Written:
        probes, traces, applied, sites = self.survey.paths, [], [], []
        for probe in probes:
            path = probe.record.path
            forks = sorted(
                {fork(path, other.record.path) for other in probes if other is not probe}
            )
            met = [site for site, _ in path]
            visits = [(met[index], met[:index].count(met[index])) for index in forks]
            model, words = self.trace(True, probe, visits)
            traces.append(Trace(model, [path[index][1] for index in forks], len(self.outputs)))
            applied += words
            sites += [site for site, _ in visits]
        applied += [
            f"A trace keeps one side of a branch, so the one in {site} became an If."
            for site in sites
        ]
        return joined(traces), list(dict.fromkeys(applied))

    def dynamo(self) -> Written:
        shapes = tuple(
            dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in self.dynamic.values()
        )
        program = torch.onnx.export(
            self.runner,
            self.runner.inputs(self.example),
            input_names=self.inputs,
            output_names=self.outputs,
            dynamic_shapes=(shapes,),
            dynamo=True,
            verbose=False,
        )
        assert program
        return program.model_proto, ["Exported with dynamo=True and Dim.DYNAMIC."]

    def script(self) -> Written:
        if self.start:
            raise Failed("A scripted module cannot pass its state out.")
        with patch.object(torch.nn.GRUCell, "forward", gru_cell):
            scripted = torch.jit.script(self.subject.module)
        arguments = self.subject.arguments(self.runner.inputs(self.example), eager=False)
        if self.subject.constants:  # a trace holds them fixed, and keeps the script inside it whole
            self.runner.module = self.subject.module = scripted
            self.runner.has_scripts = True
            scripted, arguments = self.runner.traced(self.example), self.runner.inputs(self.example)
        words = "Exported from TorchScript (torch.jit.script), which keeps loops and branches."
        return self._by_torchscript(scripted, arguments), [words]

    def _by_torchscript(
        self, module: torch.nn.Module, inputs: tuple[object, ...]
    ) -> onnx.ModelProto:
        file = io.BytesIO()
        torch.onnx.export(
            module,
            inputs,
            file,  # type: ignore[arg-type]
            input_names=self.inputs,
            output_names=self.outputs,
            dynamic_axes=self.dynamic,
            opset_version=OPSET,
            dynamo=False,
        )
        return onnx.load_from_string(file.getvalue())

    def finished(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Declare the shapes that PyTorch was seen to give. An exporter's own can be wrong."""
        graph, state = model.graph, self._live_state(model.graph)
        arrays = self.example | {name: self.start[name] for name in state}
        graph.ClearField("input")
        graph.ClearField("output")
        for name, x in arrays.items():
            sizes = [self.dynamic[name].get(axis, size) for axis, size in enumerate(x.shape)]
            graph.input.append(_declared(name, x, sizes))
        for name in self.survey.outputs:
            seen = [run[name] for p in self.survey.probes for run in p.expected if name in run]
            shapes = [x.shape for x in seen if x.size and x.ndim == seen[0].ndim] or [seen[0].shape]
            sizes = [
                some[0] if len(set(some)) == 1 else f"{name}_axis{axis}"
                for axis, some in enumerate(zip(*shapes, strict=True))
            ]
            graph.output.append(_declared(name, seen[0], sizes))
        for name, following in state.items():
            shape = enumerate(arrays[name].shape)
            sizes = [f"{following}_axis{i}" if i in self.dynamic[name] else n for i, n in shape]
            graph.output.append(_declared(following, arrays[name], sizes))
        nodes = needed(graph, [output.name for output in graph.output], set())
        graph.ClearField("node")
        graph.node.extend(nodes)
        for one in graphs(model):
            one.ClearField("value_info")
        # These hold stack traces, with the paths of this machine.
        parts: list[Any] = [model, *graphs(model), *all_nodes(model), *graph.initializer]
        for part in parts:
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
        mark_state(model, state)
        return model

    def _live_state(self, graph: onnx.GraphProto) -> dict[str, str]:
        """Leave out what is stored but never reaches an output, such as a count of calls."""
        state: dict[str, str] = {}
        while True:
            nodes = needed(graph, [*self.survey.outputs, *state.values()], set())
            read = {name for node in nodes for name in reads(node)}
            live = {name: f"next_{name}" for name in self.start if name in read}
            if live == state:
                return state
            state = live


def fork(path: Sequence[tuple[Site, bool]], other: Sequence[tuple[Site, bool]]) -> int:
    """The first branch at which two paths go different ways."""
    for index, (ours, theirs) in enumerate(zip(path, other, strict=False)):
        if ours != theirs and ours[0] == theirs[0]:
            return index
    raise Failed("Its paths differ in a loop, or in a branch on a Python number.")


def _declared(name: str, like: np.ndarray, sizes: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), sizes)


def _in_short(error: BaseException, watch: Watch | None) -> str:
    """The root cause, without the graph that follows it, and the user's line that led to it."""
    sites: list[Site | None] = []
    while True:
        sites += [Site.of(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if not error.__cause__:
            break
        error = error.__cause__
    text = str(error).strip()
    named = re.findall(r"([^\s#]+\.py)(?:\(|:)(\d+)(?:\): (\w+))?", text)
    sites += [Site.named(file, name or "the code", int(line)) for file, line, name in named[::-1]]
    first_line = re.split(r"\n| +\[Caused by", text)[0][:300].rstrip(".")
    if watch:
        sites += map(watch.operations.get, re.findall(r"aten::(\w+)", first_line))
    where = [f" It comes from {site}." for site in sites if site][-1:]
    return "".join([f"{type(error).__name__}: {first_line}.", *where])

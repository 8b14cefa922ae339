"""A node is given a type that it cannot combine with its other inputs. Where did that come in?"""

import collections
from collections.abc import Iterator

import numpy as np
import onnx

from audionnx.core.nodes import RANDOM, attribute
from audionnx.tools.diagnose import cures
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.causes.static_shapes import records
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.result import mention
from audionnx.verify.messages import parse
from audionnx.verify.trace import Step, Value

_SET_THEIR_TYPE = {"Cast": "to", **dict.fromkeys([*RANDOM, "EyeLike"], "dtype")}


def wrong_types(case: Case) -> list[Hypothesis]:
    refused = (step for step in case.trace.steps if step.problem == "unsupported")
    step = next((step for step in refused if parse(step.error).mixes_types), None)
    return [*_relabelled(case), *(_clash(case, step) if step else ())]


def _relabelled(case: Case) -> Iterator[Hypothesis]:
    """A converter changed the type that the file records, and not the attribute that sets it."""
    model, wrong = case.tracer.model, []
    for value, spec in records(case):
        key = value.step and _SET_THEIR_TYPE.get(value.step.op)
        if (
            value.step
            and key
            and str(spec.dtype) != value.dtype
            and attribute(value.step.node, key)
        ):
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
            model = cures.with_attributes(model, value.step, **{key: element})
            wrong.append((value, spec.dtype, key))
    for value, recorded, key in wrong[:1]:
        cause = (
            f"{mention(value)} still makes {value.dtype}, although the file records its result as "
            f"{recorded}: a conversion changed the record, and left the node's {key!r} attribute."
        )
        fix = f"Set its {key!r} attribute to {recorded}, or block the node in the converter."
        change = Change(f"with {key!r} set to the recorded type", model, test=Case.runs)
        yield Hypothesis("type_clash", cause, fix, [value], [change], is_guess=True)


def _clash(case: Case, step: Step) -> Iterator[Hypothesis]:
    """Try a Cast where each of the two types comes in, the rarer one first."""
    given, model = _bound_together(case, step), case.tracer.model
    counts = collections.Counter(v.dtype for v in case.values.values() if not v.constant)
    votes = collections.Counter(value.dtype for value in given)
    is_tie = len(set(votes.values())) == 1
    for odd in sorted(
        {v.dtype: v for v in given}.values(),
        key=lambda v: (votes[v.dtype], counts[v.dtype], not v.constant, v.dtype == "float32"),
    ):
        usual = next(value.dtype for value in given if value.dtype != odd.dtype)
        path = _to_entry(odd)
        cause = (
            f"{mention(path[-1])} is {odd.dtype}, but {mention(step)} combines it with {usual}, "
            "and ONNX never converts a type by itself."
        )
        casts = [cures.with_cast(model, value.name, usual) for value in (path[-1], odd)]
        changes = [Change(f"with a Cast to {usual}", cast, test=Case.runs) for cast in casts]
        fix = f"Cast it to {usual}."
        yield Hypothesis("type_clash", cause, fix, path, changes, step, has_rivals=is_tie)


def _bound_together(case: Case, step: Step) -> list[Value]:
    """The inputs that the operator's definition gives one type parameter, and that differ."""
    opset = next((o.version for o in case.model.opset_import if o.domain == step.node.domain), 1)
    if not onnx.defs.has(step.node.op_type, opset, step.node.domain):
        return []
    formal = onnx.defs.get_schema(step.node.op_type, opset, step.node.domain).inputs
    groups = collections.defaultdict(list)
    for slot, value in enumerate(step.inputs):
        if value:
            groups[formal[min(slot, len(formal) - 1)].type_str].append(value)
    return next((group for group in groups.values() if len({v.dtype for v in group}) > 1), [])


def _to_entry(value: Value) -> list[Value]:
    """Back along values of one type, by the data before the weights, to where that type starts."""
    path = [value]
    while not (path[-1].step and path[-1].step.op in _SET_THEIR_TYPE):
        same = [parent for parent in path[-1].parents if parent.dtype == value.dtype]
        if not same or (path[-1].step and path[-1].step.op in ("Shape", "Size")):
            break
        path.append(min(same, key=lambda parent: parent.constant))
    return path

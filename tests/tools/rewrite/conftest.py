import onnx
import pytest

import audionnx as ax
from audionnx.core.session import Session


@pytest.fixture(scope="session")
def evaluate():
    """The first output of a model, from a runtime in this process: a child for each is slow."""

    def first_output(model, runtime="onnxruntime", **feeds):
        used = {value.name: feeds[value.name] for value in model.graph.input}
        return next(
            iter(Session(model, runtime, {"threads": 1}, in_process=True).run(used).values())
        )

    return first_output


@pytest.fixture(scope="session")
def applied():
    """The model after one rule, which must match and must leave a valid model."""

    def apply(rule, model):
        before = model.SerializeToString()
        result = ax.apply_rules(model, rule)
        assert model.SerializeToString() == before
        assert [change.rule for change in result.applied] == [rule], result
        onnx.shape_inference.infer_shapes(result.model, check_type=True, strict_mode=True)
        return result.model

    return apply

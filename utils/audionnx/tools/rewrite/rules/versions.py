"""Rules for a file that asks for newer versions than its nodes need. Runtimes refuse it unread."""

import onnx

from audionnx.core.nodes import all_nodes
from audionnx.tools.rewrite.rule import EVERY, model_rule


@model_rule(later=EVERY)
def unused_opsets(model: onnx.ModelProto) -> list[str]:
    """An opset that no node uses is no longer imported.

    before: imports "": 17 and "ai.onnx.ml": 5
    after:  imports "": 17
    """
    used = {"", "ai.onnx", *(node.domain for node in all_nodes(model))}
    unused = [opset for opset in model.opset_import if opset.domain not in used]
    domains = [opset.domain for opset in unused]
    for opset in unused:
        model.opset_import.remove(opset)
    return domains


@model_rule(last=EVERY)
def oldest_versions(model: onnx.ModelProto) -> list[str]:
    """The file states the oldest opsets and IR version in which its nodes mean the same.

    onnx stamps a new model with its own newest versions, which the runtimes may not know yet.

        before: Relu, in opset 29 and IR version 14
        after:  Relu, in opset 14 and IR version 7
    """
    changed = []
    for opset in [] if model.functions else model.opset_import:
        domain = opset.domain.removeprefix("ai.onnx") and opset.domain  # two names for one domain
        used = {node.op_type for node in all_nodes(model) if node.domain in (domain, opset.domain)}
        if used and all(onnx.defs.has(name, opset.version, domain) for name in used):
            schemas = (onnx.defs.get_schema(name, opset.version, domain) for name in used)
            needed = max(schema.since_version for schema in schemas)
            needed = needed if domain else max(needed, 13)  # runtimes have dropped the oldest
            if needed < opset.version:
                changed.append(f"opset {opset.version}")
                opset.version = needed
    oldest = max(4, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
    if oldest < model.ir_version:
        changed.append(f"IR version {model.ir_version}")
        model.ir_version = oldest
    return changed

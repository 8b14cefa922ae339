"""Read a runtime's error text into facts. No other module searches that text."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from audionnx.core.nodes import all_nodes, node_name

_NODE = re.compile(
    r"""Name:'(.+?)' Status|[Nn]ode,? \("?(.+?)[")]|node name: (.+?)\)|Node(?:'s)?: ?(\S+)"""  # ORT
    r"""|#\d+ "(.+?)"|Building node (\S+)"""  # tract
    r"""|with (?:friendly_)?name '(.+?)'|<Node\(\w+\): (.+?)>|Operation name: (\S+)"""  # OpenVINO
)
# A fused or inlined node keeps an old name, or its output's, with something added.
_RENAMED = re.compile(r"(_inlfunc_\w*?_)?(?P<name>.+?)([./_](\w*Fusion/?|nchwc|token_\d+))*")


@dataclass(frozen=True)
class OpsetLimit:
    domain: str
    imported: int
    newest: int


@dataclass(frozen=True)
class Complaint:
    """What an error says. `nodes` are in the runtime's own spelling, outermost first."""

    gist: str
    nodes: tuple[str, ...]
    lists_knock_on_failures: bool
    newest_ir_version: int | None
    opset_limit: OpsetLimit | None
    missing_operators: frozenset[str]
    lacks_operator: bool
    lacks_kernel: bool
    mixes_types: bool
    is_about_rank: bool
    branch_shapes: str | None
    is_invalid_graph: bool
    is_out_of_memory: bool
    was_killed: bool


@functools.lru_cache(maxsize=64)
def parse(message: str) -> Complaint:
    def has(pattern: str) -> bool:
        return re.search(pattern, message) is not None

    ir_limit = re.search(r"max supported IR version: (\d+)", message)
    opset = re.search(r"Opset (\d+) is under.*domain (\S+) is till opset (\d+)", message)
    unconverted = "".join(re.findall(r"No conversion rule found for operations: (.*)", message))
    missing = re.findall(r"(\w+)(?:-\d+)?(?:,|\s*$)", unconverted)
    missing += re.findall(r"Unimplemented\((.+?)\)", message)
    branches = re.search(r"output_fact.*` \((.+ vs .+)\)", message)
    gist = _gist(message)
    return Complaint(
        gist=gist,
        nodes=tuple(next(filter(None, groups)) for groups in _NODE.findall(message)),
        lists_knock_on_failures="wasn't fully converted" in message,
        newest_ir_version=int(ir_limit[1]) if ir_limit else None,
        opset_limit=OpsetLimit(opset[2], int(opset[1]), int(opset[3])) if opset else None,
        missing_operators=frozenset(missing),
        lacks_operator=bool(missing) or has("No Op registered|not a registered"),
        lacks_kernel=has("find an implementation|Type '.*is invalid"),
        mixes_types=has("bound to different types"),
        is_about_rank=has("(?i)rank"),
        branch_shapes=branches[1] if branches else None,
        is_invalid_graph=has("INVALID_GRAPH|invalid model"),
        is_out_of_memory=bool(re.search("(?i)alloc|overflow|too large|memory|SIGKILL", gist)),
        was_killed="(SIGKILL" in message,
    )


def named_nodes(message: str, model: onnx.ModelProto, names: Sequence[str] = ()) -> list[int]:
    """The nodes that an error names, outermost first, by their place in `all_nodes(model)`."""
    nodes, complaint = list(all_nodes(model)), parse(message)
    names = names or list(map(node_name, nodes))
    inputs = {value.name for value in model.graph.input}
    found = []
    for spelled in complaint.nodes:
        if spelled in names:
            found.append(names.index(spelled))
        elif spelled not in inputs:
            stem = match["name"] if (match := _RENAMED.fullmatch(spelled)) else spelled
            matches = [
                (len(name), index)
                for index, node in enumerate(nodes)
                for name in (node.name, *node.output)
                if name and (stem == name or stem.startswith((f"{name}.", f"{name}/")))
            ]
            found += [max(matches)[1]] if matches else []
    return sorted(found)[:1] if complaint.lists_knock_on_failures else list(dict.fromkeys(found))


def logged_optimisers(log: str) -> list[str]:
    """The names in ONNX Runtime's verbose log."""
    return re.findall(r"GraphTransformer (\w+) modified", log.replace("\0", ""))


def _gist(message: str) -> str:
    """The telling part of an error, without its C++ and Rust scaffolding."""
    if "detailed log" in message:  # OpenVINO's first entry says more than its summary
        message = message.partition("with a message:")[2].partition("\n\n")[0] or message
    message = message.partition("note: run with")[0].rpartition("Status Message: ")[2]
    message = re.split(
        r" was false\. (?=\S)|Caused by:|Summary:|\[ONNXRuntimeError\] : \d+ : \w+ : |\) , Error ",
        message,
    )[-1]
    message = re.sub(r"Load model from \S+ failed:", "", message)
    message = re.sub(
        r"\S+\.(h|cc):\d+ (.*\) (const )?(\[with .*?\] )?(?=[A-Z\[])|\w+ )", "", message
    )
    lines = [re.sub(r"^(\d+:|--) ", "", line.strip()) for line in message.splitlines()]
    lines = [line for line in lines if re.search("[a-z]{3}", line) and "panicked at" not in line]
    text = " ".join(lines if "crashed" in message else lines[-1:])
    return text if len(text) <= 240 else text[:240] + "..."

"""The one place where a helper reaches for a tool. Each is imported only when it is needed."""

import pkgutil
from collections.abc import Callable
from typing import Any

_TOOLS = {
    "WebAdapter": "audionnx.tools.ports.web",
    "fix_inputs": "audionnx.graph.facts",
    "halves_if_merged": "audionnx.graph.halves",
    "kept_if_merged": "audionnx.graph.halves",
    "state_if_merged": "audionnx.graph.halves",
    "without_known_faults": "audionnx.tools.rewrite.for_streams",
    "form_that_runs": "audionnx.tools.rewrite.for_streams",
    "streamline": "audionnx.tools.batching.transform",
    "batch_over_time": "audionnx.tools.batching.transform",
    "batch_over_streams": "audionnx.tools.batching.transform",
}


def tool(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"{_TOOLS[name]}:{name}")

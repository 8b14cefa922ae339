"""Write the tables of docs/ that come from elsewhere: the errors, and the rewrite rules."""

import itertools
import re
from pathlib import Path

from audionnx.core.runtimes import RUNTIMES
from audionnx.tools.explain import Cause, known_errors
from audionnx.tools.rewrite.rule import Rule, faults_of, table

DOCS = Path(__file__).resolve().parents[1] / "docs"
START, END = "<!-- written by utils/write_tables.py -->", "<!-- end -->"


def link(cause: Cause) -> str:
    """With JupyterLab's anchor: the heading, with hyphens for spaces. It decodes no %22."""
    anchor = cause.section.replace("`", "").replace(" ", "-")
    return f"[Chapter {cause.chapter}](../notebooks/{cause.notebook.name}#{anchor})"


def error_index() -> list[str]:
    lines = []
    for group, errors in itertools.groupby(known_errors(), lambda error: error.group):
        lines += [f"## {group}", ""]
        for error in errors:
            wordings = [f"`{words.replace('…', ' … ')}`" for words in error.says]
            first, *others = [error.symptom, *wordings] if error.symptom else wordings
            lines += [f"**{first}**" + (f" (also {', '.join(others)})" if others else ""), ""]
            lines += [f"- {one.cause} {one.fix} {link(one)}" for one in error.causes]
            lines.append("")
    return lines


def rule_table() -> list[str]:
    def need(rule: Rule, runtime: str) -> str:
        stages = [stage for stage in ("first", "later", "last") if runtime in getattr(rule, stage)]
        stars = [r"\*" for fault in faults_of(runtime) if fault.cure is rule]
        return " ".join(stages + stars[:1])

    lines = ["| Rule | What it does | ONNX Runtime | tract | OpenVINO |", "| :-- " * 5 + "|"]
    for name, rule in sorted(table().items()):
        cells = [f"`{name}`", rule.summary, *(need(rule, runtime) for runtime in RUNTIMES)]
        lines.append(f"| {' | '.join(cells)} |")
    return [*lines, ""]


def pages() -> dict[Path, str]:
    """What each page should hold."""
    written = {}
    for name, lines in (("errors.md", error_index()), ("rewrites.md", rule_table())):
        before, _, after = re.split(f"{START}|{END}", (DOCS / name).read_text(encoding="utf-8"))
        written[DOCS / name] = before + "\n".join([START, "", *lines, END]) + after
    return written


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

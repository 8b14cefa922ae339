"""Each exercise's check must accept its solution, and refuse a wrong answer.

tests/answers/<notebook>.toml has an `[[exercise]]` for each, in order, with a `wrong` answer and a
list of other `right` ones: rounded, or in another shape. Trying an answer must raise no error,
except those whose words the file lists as `refusals`.
"""

import re
import tomllib
from pathlib import Path

import pytest

from audionnx.show.checks import RIGHT, UNANSWERED, WRONG
from audionnx.show.optional import SKIPPED
from helpers import unavailable

ANSWERS = Path(__file__).with_name("answers")


def solution_code(markdown):
    (code,) = re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)
    return code


class ExerciseChecks(pytest.Item):
    """A test that borrows the kernel in which nbval has just run the notebook."""

    def runtest(self):
        answers, checks, solutions = map(self._sources, ("answer", "check", "solution"))
        if not checks:
            return
        listed = tomllib.loads((ANSWERS / f"{self.path.stem}.toml").read_text("utf-8"))
        skipped = None
        for empty, check, solution, others in zip(
            answers, checks, solutions, listed["exercise"], strict=True
        ):
            tries = [(code, RIGHT) for code in (*others.get("right", []), solution_code(solution))]
            # The solution comes last and stays, because a later step may build on it.
            for answer, verdict in ((others["wrong"], WRONG), ("", UNANSWERED), *tries):
                self._execute(empty)
                self._execute(answer)
                said = self._execute(check)
                if SKIPPED in said:
                    skipped = said
                    break
                is_refusal = any(words in said for words in listed.get("refusals", []))
                assert said.startswith(verdict), f"{answer}\n{said}"
                assert is_refusal or "raised" not in said, f"{answer}\n{said}"
        if skipped:
            unavailable(skipped)

    def reportinfo(self):
        return self.path, 0, self.name  # pytest cannot report a skip without a line number

    def _sources(self, tag):
        return [
            cell.source for cell in self.parent.nb.cells if tag in cell.metadata.get("tags", [])
        ]

    def _execute(self, source):
        printed = []
        reply = self.parent.kernel.kc.execute_interactive(
            source,
            timeout=300,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
        )
        assert reply["content"]["status"] == "ok", f"{source}\n{reply['content'].get('evalue')}"
        return "".join(printed)

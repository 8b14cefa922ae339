"""What `repair` hands back, and the folder that it saves, which works without audionnx."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from audionnx.core import decoding
from audionnx.core.files import PathLike, as_path, check_writable, save_arrays, scratch_folder
from audionnx.core.model import save_model
from audionnx.core.report import Block, Field, Report, Table, escape_markdown
from audionnx.core.runtimes import WEB, check_runtime
from audionnx.core.signature import Arrays, input_specs, output_specs
from audionnx.tools.ports.vectors import Vectors
from audionnx.tools.repair import web_folder
from audionnx.tools.repair.usage import Usage
from audionnx.tools.repair.waveform import Waveform
from audionnx.tools.rewrite.result import Applied, Blocker, blocker_rows
from audionnx.verify.verdict import Verdict

FORMAT, DECODER_FORMAT, VERSION = "audionnx-repair", "audionnx-repair-decoder", 1
FILES = ("model.onnx", "README.md", "run_model.py", "settings.json", "inputs.npz", "vectors.json")
OPTIONAL_FILES = ("decoding.py", "first_step.onnx", "expected.npz")
SCRIPT = Path(__file__).with_name("run_model.py")
_README = """\
# A model for {runtime}

`audionnx repair` wrote this folder from {source}.

{report}

## Run it

{instructions}
`settings.json` says which output refills which state input.
"""
_INSTRUCTIONS = """\
`run_model.py` needs only `pip install {packages}`.

```bash
python run_model.py  # {self_test}
python run_model.py {example} results.npz
```

{how}"""
_STACKED = "The results hold each output under its name, with the chunks along a new first axis."
_ABOUT_AUDIO = f"It reads any usual audio format. {_STACKED}"
_ABOUT_ARRAYS = f"""An `.npz` holds an array for each input, as `inputs.npz` does. Leave the state
out, and put the chunks of a stream along a new first axis. {_STACKED}"""
_ABOUT_STEPS = """In an `.npz`, `2/NAME` belongs to step 2, counted from 0, and a plain `NAME` to
every step. Copy the script's `Decoder` into your own loop. `first_step.onnx`, if it is there, runs
the first step. Keep the caches in `kept` from that step: later ones do not compute them."""


@dataclass(frozen=True)
class Script:
    """What `run_model.py` needs. `example` is one call from fresh state, for the original.

    A merged decoder has the original's `expected` outputs of each step, in place of `vectors`.
    """

    usage: Usage
    example: Arrays
    waveform: Waveform | None
    cautions: list[str]
    vectors: Vectors | None
    expected: list[Arrays]

    @classmethod
    def of(
        cls, model: onnx.ModelProto, usage: Usage, vectors: Vectors | None, runs: Sequence[Arrays]
    ) -> "Script":
        waveform, cautions = usage.waveform, []
        if waveform and waveform.chunk is None:
            shape = input_specs(model)[waveform.input].shape or ()
            if sizes := [size for size in shape if isinstance(size, int) and size > 1]:
                waveform = dataclasses.replace(waveform, chunk=sizes[0])
                cautions = [f"The model takes only {sizes[0]} samples, so a recording is cut up."]
        expected = [_without(run, usage.state.values()) for run in runs] if usage.halves else []
        return cls(usage, usage.trial.calls[0] | usage.start, waveform, cautions, vectors, expected)

    @property
    def takes_audio(self) -> bool:
        return self.waveform is not None and not self.usage.unknown


@dataclass(frozen=True)
class Repaired(Report):
    """A model for one runtime, with what was done to it, what was guessed and what is left.

    `facts` are the sizes and values now fixed in the model, which you stated or fed it. `assumed`
    are the guesses, in the model or in its script. `warnings` are signs that it is fed wrongly.
    `source` names the original. `first` is `model`, except for a merged decoder that was split:
    it then runs the first step, and `model` the rest.
    """

    first: onnx.ModelProto = field(repr=False)
    model: onnx.ModelProto = field(repr=False)
    target: str
    applied: list[Applied]
    facts: list[str]
    assumed: list[str]
    remaining: list[Blocker]
    check: Verdict
    warnings: list[str]
    notes: list[str]
    script: Script = field(repr=False)
    source: str = field(default="", kw_only=True)

    @property
    def verified(self) -> bool:
        """The target gave the original's outputs, and nothing was guessed."""
        return self.check.verdict == "matches" and not self.assumed

    @property
    def undecided(self) -> bool:
        """The target runs it, but on a guess, or with outputs that could not be checked."""
        return self.check.undecided or (self.check.verdict == "matches" and not self.verified)

    def save(self, folder: PathLike) -> Path:
        """Write the model, a README, vectors from the original and a script that runs it.

        No file is ever replaced. docs/repair.md describes the folder.
        """
        script = self.script
        settings, arrays = _as_decoder(self) if script.usage.halves else _as_model(self)
        settings |= {"version": VERSION, "runtime": check_runtime(self.target)}
        settings |= {"state": script.usage.state, "doubts": self.doubts()}
        with _staging(folder) as staged:
            save_model(self.model, staged / "model.onnx")
            if self.first is not self.model:
                save_model(self.first, staged / "first_step.onnx")
            if self.target == WEB:
                settings["initial"] = web_folder.initial_tensors(_initial_inputs(self))
                web_folder.write_for_node(staged, _calls(script), script.expected)
            else:
                _write_for_python(staged, arrays, script)
            if script.vectors:
                script.vectors.save(staged / "vectors.json")
            (staged / "settings.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
            (staged / "README.md").write_text(_readme(self), encoding="utf-8")
        return as_path(folder)

    def doubts(self) -> list[str]:
        """What the saved script prints at every run."""
        doubts = [f"Assumed: {guess}" for guess in self.assumed]
        doubts += [f"Warning: {warning}" for warning in self.warnings]
        if self.check.verdict != "matches":
            doubts.insert(0, f"Not verified: {self.check}")
        return doubts

    def blocks(self) -> Iterator[Block]:
        if self.verified:
            yield Field("Result", f"verified in {self.target}{', but:' if self.warnings else ''}")
        elif self.undecided:
            yield Field("Result", f"undecided. It runs in {self.target}, but is not verified.")
        else:
            yield Field("Result", f"not repaired for {self.target}")
        yield from (Field("Warning", warning) for warning in self.warnings)
        yield from (Field("Assumed", guess) for guess in self.assumed)
        if self.applied:
            yield Table(["applied", "what it does"], [(a.rule, a.summary) for a in self.applied])
        else:
            yield Field("Applied", "nothing")
        yield Field("Fixed in the model", "; ".join(self.facts) or "nothing")
        if self.script.takes_audio:
            yield Field("A recording", self.script.waveform)
        if halves := self.script.usage.halves:
            counts = len(halves.state) - len(halves.kept), len(halves.kept)
            text = "{} are refilled by every step, and {} by the first only"
            yield Field("Caches", text.format(*counts))
        if rows := blocker_rows(self.remaining, self.check):
            yield Table(["still blocked by", "operator", "why"], rows[:10])
        yield Field("Check, given those guesses" if self.assumed else "Check", self.check)
        yield from (Field("Note", note) for note in self.notes)


def _as_model(result: Repaired) -> tuple[dict, dict[str, Arrays]]:
    """The settings and the .npz files of the ordinary format, which docs/formats.md describes."""
    script = result.script
    settings = {
        "format": FORMAT,
        **_names(result.model),
        "waveform": script.waveform and dataclasses.asdict(script.waveform),
        "cautions": script.cautions,
        "unknown": script.usage.unknown,
    }
    return settings, {"inputs.npz": script.example}


def _as_decoder(result: Repaired) -> tuple[dict, dict[str, Arrays]]:
    """The same for a merged decoder."""
    usage, halves = result.script.usage, result.script.usage.halves
    assert halves
    # A float16 or quantized model can pass its check further off than the usual tolerance.
    snr = result.check.snr if result.check.matches and result.check.snr else np.inf
    first_file = "model.onnx" if result.first is result.model else "first_step.onnx"
    settings = {
        "format": DECODER_FORMAT,
        "first": {"file": first_file, **_names(result.first)},
        "later": {"file": "model.onnx", **_names(result.model)},
        "flag": {"input": halves.flag, "first": usage.trial.calls[0][halves.flag].tolist()},
        "kept": halves.kept,
        "start": {name: [zeros.shape, zeros.dtype.name] for name, zeros in usage.start.items()},
        "tolerance": max(1e-3, float(f"{4 * 10 ** (-snr / 20):.1g}")),  # of an output's peak
    }
    steps = _calls(result.script)
    steady = {n: a for n, a in steps[0].items() if all(np.array_equal(a, s[n]) for s in steps)}
    if len(steady) == len(steps[0]):  # something has to count the steps
        del steady[min(steady, key=lambda name: steady[name].size)]
    inputs = steady | _numbered([_without(step, steady) for step in steps])
    return settings, {"inputs.npz": inputs, "expected.npz": _numbered(result.script.expected)}


def _write_for_python(folder: Path, arrays: dict[str, Arrays], script: Script) -> None:
    for file, content in arrays.items():
        save_arrays(folder / file, content)
    shutil.copyfile(SCRIPT, folder / "run_model.py")
    if script.waveform:
        shutil.copyfile(decoding.__file__, folder / "decoding.py")


def _calls(script: Script) -> list[Arrays]:
    """The example call, or each step of a merged decoder, without what the script supplies."""
    usage = script.usage
    if usage.halves:
        return [_without(call, [usage.halves.flag, *usage.state]) for call in usage.trial.calls]
    return [_without(script.example, usage.state)]


def _initial_inputs(result: Repaired) -> Arrays:
    """What a page cannot know: how the state starts, and what goes with a recording."""
    script, example = result.script, result.script.example
    if script.usage.halves:
        return {name: example[name] for name in (script.usage.halves.flag, *script.usage.state)}
    if not script.waveform:
        return {name: example[name] for name in script.usage.state}
    silence = {script.waveform.input: np.zeros_like(example[script.waveform.input])}
    return {name: (example | silence)[name] for name in input_specs(result.model)}


def _names(model: onnx.ModelProto) -> dict[str, list[str]]:
    return {"inputs": list(input_specs(model)), "outputs": list(output_specs(model))}


def _without(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return {name: array for name, array in arrays.items() if name not in names}


def _numbered(steps: Sequence[Arrays]) -> Arrays:
    return {f"{at}/{name}": step[name] for at, step in enumerate(steps) for name in step}


def _readme(result: Repaired) -> str:
    script, runtime = result.script, check_runtime(result.target)
    self_test, example, how = (
        "only runs it: there is nothing to compare with",
        "feeds.npz",
        _ABOUT_ARRAYS,
    )
    if script.vectors or script.expected:
        self_test = "checks it against the outputs that the original model gave"
    if script.takes_audio:
        example, how = "speech.wav", _ABOUT_AUDIO
    if runtime == WEB:
        instructions = web_folder.INSTRUCTIONS.format(
            self_test=self_test,
            example="speech.wav" if script.takes_audio else "feeds.json",
            how=web_folder.ABOUT_A_DECODER if script.usage.halves else web_folder.ABOUT_A_PAGE,
        )
    else:
        instructions = _INSTRUCTIONS.format(
            packages=f"numpy {runtime} av soxr" if script.takes_audio else f"numpy {runtime}",
            self_test=self_test,
            example=example,
            how=_ABOUT_STEPS if script.usage.halves else how,
        )
    return _README.format(
        runtime=runtime,
        source=escape_markdown(result.source),
        report=result._repr_markdown_(),
        instructions=instructions,
    )


def check_destination(folder: PathLike) -> Path:
    """Refuse a folder that cannot be written, or in which a file would be replaced."""
    folder = as_path(folder)
    if os.path.lexists(folder) and not folder.is_dir():
        raise FileExistsError(f"{folder} exists, and is not a folder. Choose another name.")
    _refuse_to_replace(folder, FILES + OPTIONAL_FILES)
    check_writable(folder)
    return folder


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise FileExistsError(f"{folder / name} exists. Choose another folder.")


@contextlib.contextmanager
def _staging(folder: PathLike) -> Iterator[Path]:
    """Somewhere to write first, so that a failure leaves no half of a file or of a folder."""
    folder = check_destination(folder)
    with scratch_folder(folder) as scratch:
        yield Path(scratch)
        names = os.listdir(scratch)
        _refuse_to_replace(folder, names)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name in names:
                Path(scratch, name).rename(folder / name)
        except BaseException:  # Ctrl-C too
            for name in set(names) - set(os.listdir(scratch)):
                (folder / name).unlink()
            raise

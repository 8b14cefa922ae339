"""Make a model work in a runtime, check it, and save it with a script that runs it.

Exits with 0 if the result is verified, 1 if it could not be repaired, 2 if something is missing or
wrong in the arguments, and 3 if it runs, but on a guess or with outputs that could not be checked.
The folder is written with 0 and 3.
"""

import argparse
import json
import warnings
from typing import Any

from audionnx.core.errors import InputError
from audionnx.core.report import print_anywhere


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="an .onnx file")
    add("--runtime", required=True, help="onnxruntime, onnxruntime-web, tract or openvino")
    add("--opset", type=int, metavar="N", help="lower it to this opset, for an old runtime")
    add("--out", required=True, metavar="DIR", help="the folder to write; nothing is overwritten")
    add("--audio", metavar="FILE", help="a recording to check the model on")
    add("--inputs", metavar="FILE", help="feeds by input name, as .npz or .json")
    add("--chunk", type=int, metavar="N", help="new samples in each call")
    add("--context", type=int, metavar="N", help="earlier samples to put before each chunk")
    add("--sample-rate", type=int, metavar="HZ", help="the model's rate, if its file does not say")
    front_ends = "whisper", "kaldi", "sherpa-onnx"
    add("--features", choices=front_ends, help="put this front end before the model")
    add("--cmvn", metavar="FILE", help="the model's means and variances, for that front end")
    for flag, example, meaning in (
        ("--shape", "NAME=1,576", "fix an input's shape; a word keeps an axis dynamic"),
        ("--value", "NAME=16000", "turn an input into a constant"),
        ("--state", "INPUT=OUTPUT", "carry this output to this input, if it is not found"),
    ):
        add(flag, action="append", default=[], metavar=example, help=f"{meaning}. Repeatable.")


def execute(options: argparse.Namespace) -> int:
    from audionnx.core.model import load_model
    from audionnx.tools.ports.json_files import load_calls
    from audionnx.tools.repair.procedure import repair
    from audionnx.tools.repair.result import check_destination

    check_destination(options.out)
    model = load_model(options.model)
    shapes = {name: _shape(text) for name, text in _pairs("--shape", options.shape).items()}
    values = {n: _value(model, n, text) for n, text in _pairs("--value", options.value).items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)  # the report holds repair's own
        result = repair(
            options.model,
            options.runtime,
            load_calls(options.inputs, model) if options.inputs else None,
            shapes=shapes,
            values=values,
            opset=options.opset,
            audio=options.audio,
            chunk=options.chunk,
            context=options.context,
            sample_rate=options.sample_rate,
            state=_pairs("--state", options.state) or None,
            features=options.features,
            cmvn=options.cmvn,
        )
    print_anywhere(str(result))
    if not (result.verified or result.undecided):
        print("Nothing was written. `audionnx doctor` traces a failure to its origin.")
        return 2 if result.check.verdict == "not checked" else 1
    print_anywhere(f"Saved in {result.save(options.out)}")
    return 0 if result.verified else 3


def _pairs(flag: str, arguments: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        if not name or name in pairs:
            raise InputError(f"{flag} takes NAME=..., once for each input, not {argument!r}.")
        pairs[name] = text
    return pairs


def _shape(text: str) -> list[int | str | None]:
    sizes = [size.strip() for size in text.strip("[]() ").split(",") if size.strip()]
    return [int(s) if s.isdecimal() else None if s in ("?", "-1") else s for s in sizes]


def _value(model: Any, name: str, text: str) -> object:
    """Numbers with commas between them, in the shape that the input declares."""
    import numpy as np

    from audionnx.core.signature import check_names, input_specs

    specs = input_specs(model, optional=True)
    check_names([name], specs)
    declared = specs[name].shape or ()
    try:
        numbers = np.array(json.loads(f"[{text.lower()}]"), float)
        shape = [size if isinstance(size, int) else 1 for size in declared]
        return numbers.reshape(shape if numbers.size == np.prod(shape) else -1).tolist()
    except (ValueError, TypeError):
        raise InputError(f"--value {name} takes numbers, such as 16000, not {text!r}.") from None

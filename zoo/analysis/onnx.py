"""Export a run as an ONNX model with a free batch size and length, and check it against the run before keeping it."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.analysis.probes import Probe, probes_for
from zoo.runs.model import Model
from zoo.runs.run import Run
from zoo.runs.transfer import text_inputs
from zoo.utils.errors import InputError, first_line, needs_extra

MODEL, ABOUT, TOKENIZER = "model.onnx", "model.json", "tokenizer.json"
FORMAT = 1
OPSET = 20
TOLERANCE = 1e-4
REFUSED = {
    "causal_orchid": "the number of its kernels depends on the length",
    **dict.fromkeys(["s4d", "liquid_s4"], "the exporter lacks the complex functions of its filter"),
}


def write_onnx(run: Run, folder: Path) -> float:
    """Write the model and its description. Return the largest error of ONNX Runtime on the probes."""
    names = list(dict.fromkeys(spec.name for spec in run.config.mixers))
    for name in names:
        if name in REFUSED:
            raise InputError(f"{name} cannot be exported to ONNX: {REFUSED[name]}. Use zoo.load to serve this run.")
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise needs_extra("format=onnx", "onnx")
    model, (example, *others) = run.model, probes_for(run)
    model.to_units = run.objective.to_units
    refusal = f"{'+'.join(names)} on {model.task_name} cannot be exported to ONNX"
    try:
        _trace(model, example, has_free_length=any(_is_other_length(probe, example) for probe in others), folder=folder)
        error = _largest_error(model, folder, [example, *others])
    except Exception as failure:  # the exporter and the runtime share no base class
        cause: BaseException = failure
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{refusal} with a free batch and length. {first_line(cause)}") from failure
    if not error <= TOLERANCE:
        raise InputError(f"{refusal}: ONNX Runtime's outputs differ from the run's by {error:.1e}.")
    _describe(run, folder)
    return error


def _is_other_length(probe: Probe, example: Probe) -> bool:
    return probe["inputs"].shape[1:] != example["inputs"].shape[1:]


@torch.no_grad()
def _trace(model: Model, example: Probe, *, has_free_length: bool, folder: Path) -> None:
    axes = {name: {0: "batch"} for name in example}
    if has_free_length:
        for name, tensor in example.items():
            is_in_tokens = "mask" not in example or tensor.shape[1] == example["mask"].shape[1]
            axes[name][1] = "length" if is_in_tokens else "samples"
    with _quietly():
        program = torch.onnx.export(
            model,
            tuple(example.values()),
            input_names=list(example),
            output_names=["outputs"],
            dynamic_shapes=tuple(axes.values()),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this installation
    program.save(folder / MODEL)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's notes on its own workings, which a user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@torch.no_grad()
def _largest_error(model: Model, folder: Path, probes: list[Probe]) -> float:
    """Compare the written file with the model. A regression's error is in standard deviations of its targets."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised, and need not be printed too
    session = onnxruntime.InferenceSession(folder / MODEL, options, providers=["CPUExecutionProvider"])
    errors: list[Tensor] = []
    for probe in probes:
        expected = model(*probe.values())
        got = torch.from_numpy(session.run(None, {name: tensor.numpy() for name, tensor in probe.items()})[0])
        if got.shape != expected.shape:
            raise InputError(f"The outputs are {tuple(got.shape)}, and the run's {tuple(expected.shape)}.")
        unit = model.to_units(torch.ones_like(expected)) - model.to_units(torch.zeros_like(expected))
        errors.append(((got - expected) / unit).abs().max())
    return float(torch.stack(errors).max())  # torch's max keeps a NaN


def _describe(run: Run, folder: Path) -> None:
    """Write what a program without this library needs to make the inputs and to read the outputs."""
    about: dict[str, Any] = {"format": FORMAT, "task": run.model.task_name, "objective": run.objective.name}
    if schema := run.task.data_schema():
        about["inputs"] = {"kind": type(schema.inputs).__name__.lower()} | asdict(schema.inputs)
        if (text := text_inputs(run.task)) and (tokenizer := text.coder.content):
            (folder / TOKENIZER).write_text(tokenizer, encoding="utf-8")
            about["inputs"]["tokenizer"] = TOKENIZER
    (folder / ABOUT).write_text(json.dumps(about | {"labels": run.model.labels}, indent=1), encoding="utf-8")

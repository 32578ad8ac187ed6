"""Carry out `zoo export`, which writes a run as a folder for transformers, or for ONNX Runtime."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from zoo.analysis import onnx
from zoo.runs.run import Run
from zoo.runs.transfer import text_inputs
from zoo.settings.plugins import PathLike, Plugins
from zoo.tasks.base import TASKS
from zoo.utils.errors import InputError, check_choice, first_line
from zoo.utils.io import PARTIAL, user_path

Format = Literal["transformers", "onnx"]
CONFIG = "config.json"
AUTO_CLASSES = {
    "lm": "AutoModelForCausalLM",
    "mlm": "AutoModelForMaskedLM",
    "match": "AutoModel",
    "tag": "AutoModelForTokenClassification",
}


def export(run: PathLike, /, *, out: PathLike, format: Format = "transformers", plugins: Plugins | None = None) -> None:
    """Write a run as a folder that transformers or ONNX Runtime loads, as `zoo export` does.

    Args:
        run: The run's folder.
        out: A new or empty folder.
        format: `transformers` takes a run on text or letters. `onnx` writes `model.onnx`, with a free batch and length.
        plugins: The run's plugins, if it has any.

    Example:
        zoo.export("runs/rna", out="rna-onnx", format="onnx")
    """
    export_run(Run.open(run, {"plugins": plugins}), user_path(out), format)


def export_run(run: Run, out: Path, format: Format) -> str:
    """Write the folder, and return a note that says how to load it."""
    check_choice("format", format, Format)
    was_killed = any(out.glob(f".*{PARTIAL}")) and not any((out / name).exists() for name in (CONFIG, onnx.MODEL))
    if out.exists() and (out.is_file() or (any(out.iterdir()) and not was_killed)):
        raise InputError(f"{out} exists, and is not an empty folder. Choose another out=DIR.")
    return _for_onnx(run, out) if format == "onnx" else _for_transformers(run, out)


def _for_onnx(run: Run, out: Path) -> str:
    with _filling(out, last=onnx.MODEL) as scratch:
        error = onnx.write_onnx(run, scratch)
    return (
        f"Wrote {out}. Its outputs were within {error:.0e} of the run's. To load it:\n\n  import onnxruntime\n\n"
        f"  session = onnxruntime.InferenceSession({str(out / onnx.MODEL)!r})"
    )


def _for_transformers(run: Run, out: Path) -> str:
    inputs, task = text_inputs(run.task), run.config.task.name
    if inputs is None or not TASKS.is_built_in(task):
        needs = "zoo export takes a run of lm or mlm, or of classify, regress or tag on text or letters"
        fix = f"Use zoo.load for this run on {task}, or add format=onnx."
        raise InputError(f"{needs}, and {run.folder.path} is not one. {fix}")
    from zoo.analysis.hf_export import convert  # it needs an extra

    model, tokenizer = convert(run, inputs)
    with _filling(out, last=CONFIG) as scratch:
        try:
            model.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
        except Exception as error:  # safetensors and tokenizers raise their own errors for a full disk
            raise OSError(f"Cannot write to {out}. {first_line(error)}") from error
    auto_class, name = AUTO_CLASSES.get(task, "AutoModelForSequenceClassification"), str(out)
    return (
        f"Wrote {out}. To load it:\n\n  import zoo.hf\n  from transformers import {auto_class}, AutoTokenizer\n\n"
        f"  model = {auto_class}.from_pretrained({name!r})\n  tokenizer = AutoTokenizer.from_pretrained({name!r})"
    ) + "\n\nThe run cut its records. To do the same, call the tokenizer with truncation=True." * bool(
        inputs.max_length
    )


@contextmanager
def _filling(out: Path, *, last: str) -> Iterator[Path]:
    """Yield a scratch folder whose files then move to `out`, so an interrupted export leaves nothing that loads."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    for abandoned in out.glob(f".*{PARTIAL}"):
        shutil.rmtree(abandoned)
    try:
        with tempfile.TemporaryDirectory(PARTIAL, ".", out) as scratch:
            yield Path(scratch)
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == last):
                file.replace(out / file.name)
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()

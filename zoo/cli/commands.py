"""Run each subcommand, and print its result."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ess.errors import AuditError
from ess.reporting.advice import in_words
from ess.reporting.table import comparison
from zoo.analysis import predict as predicting
from zoo.analysis.audit import api as auditing
from zoo.analysis.bed import write_bed
from zoo.analysis.distill import distill as fit_student
from zoo.analysis.explain import ExplainOptions, explanations
from zoo.analysis.export import export_run
from zoo.analysis.generate import continue_prompt
from zoo.analysis.output_files import write_csv, writing_output
from zoo.analysis.predict import Predictor
from zoo.analysis.score import score_table
from zoo.analysis.truncate import smallest_rank
from zoo.cli.listing import show_catalogue, show_options
from zoo.cli.tune import tune
from zoo.runs.run import Run
from zoo.settings.options import complete
from zoo.settings.overrides import Axis, parse_words
from zoo.settings.plugins import load_plugins
from zoo.sweeps.launcher import is_launcher_key
from zoo.sweeps.sweep import run_sweep
from zoo.training import api
from zoo.training.logging import split_lines
from zoo.utils.errors import InputError
from zoo.utils.formatting import counted, plain_console, printable
from zoo.utils.io import user_path
from zoo.utils.registry import check_options, parameters_of
from zoo.utils.system import keep_freed_memory
from zoo.utils.words import as_typed

Settings = dict[str, Any]


def run(command: str, words: Sequence[str], multirun: bool) -> None:
    names, settings = parse_words(words)
    for key, values in settings.items():
        if isinstance(values, Axis) and not multirun and command != "leaderboard":
            fix = (
                "Add -m for a sweep. If the option takes a list, give"
                if command == "train"
                else "If the option takes a list, give"
            )
            raise InputError(f"{key} has several values. {fix} it in brackets: {key}={as_typed(values)}")
    commands = {
        "list": list_,
        "train": sweep if multirun else train,
        "eval": evaluate,
        "predict": predict,
        "embed": embed,
        "score": score,
        "explain": explain,
        "generate": generate,
        "export": export,
        "audit": audit,
        "leaderboard": leaderboard,
        "report": report,
        "bench": bench,
        "truncate": truncate,
        "distill": distill,
        "convert": convert,
        "tune": tune,
    }
    keep_freed_memory()
    try:
        commands[command](names, settings)
    except AuditError as error:
        raise InputError(str(error)) from error
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def list_(names: list[str], settings: Settings) -> None:
    check_options("key", settings, ["plugins"])
    load_plugins(settings.get("plugins"))
    for name in names:
        show_options(name)
    if not names:
        show_catalogue()


def train(names: list[str], settings: Settings) -> None:
    _refuse_names(names, "mixer=orchid")
    if any(map(is_launcher_key, settings)):
        raise InputError("A launcher runs the jobs of a sweep. Add -m, as in: zoo train -m hydra/launcher=joblib")
    api.train(**settings)


def sweep(names: list[str], settings: Settings) -> None:
    _refuse_names(names, "mixer=orchid,hyena")
    axes = {key: values for key, values in settings.items() if isinstance(values, Axis)}
    run_sweep({key: value for key, value in settings.items() if key not in axes}, axes)


def leaderboard(names: list[str], settings: Settings) -> None:
    from zoo.leaderboard import running

    _refuse_names(names, "suite=smoke")
    running.leaderboard({key: list(value) if isinstance(value, Axis) else value for key, value in settings.items()})


def report(names: list[str], settings: Settings) -> None:
    from zoo.reporting import command

    command.report(names, settings)


def bench(names: list[str], settings: Settings) -> None:
    from zoo.bench import command

    _refuse_names(names, "mixers=[orchid,attention]")
    command.bench(settings)


def _refuse_names(names: list[str], example: str) -> None:
    if names:
        raise InputError(f"{names[0]!r} is not a setting. Write key=value, as in {example}, and quote any spaces.")


def evaluate(names: list[str], settings: Settings) -> None:
    run, files = _one_run(names[:1], "eval"), names[1:]
    scores = api.evaluate_files(run, files, settings) if files else api.evaluate_run(run, settings)
    plain_console().print(f"{run}\n{split_lines(scores)}")


def generate(names: list[str], settings: Settings) -> None:
    if len(names) > 1:
        raise InputError('Name one run folder, and give the text as prompt="To be", in quotes if it has spaces.')
    for text in continue_prompt(_one_run(names, "generate"), settings):
        print(*map(printable, text.split("\t")), sep="\t", end="", flush=True)
    print()


def export(names: list[str], settings: Settings) -> None:
    check_options("key", settings, ["out", "format", "plugins", "task.tokenizer"])
    run, out = _one_run(names, "export"), settings.pop("out", None)
    if out is None:
        raise InputError(f"Name a folder to write, as in: zoo export {run} out=my-model")
    format = settings.pop("format", "transformers")
    opened = Run.open(run, settings)
    if format == "onnx":
        print("Tracing and checking the model. That can take a minute.", flush=True)
    plain_console().print(export_run(opened, user_path(out), format))


def truncate(names: list[str], settings: Settings) -> None:
    def show(rank: int, accuracy: float) -> None:
        print(f"rank {rank:3}  accuracy {accuracy:6.1%}", flush=True)

    result = smallest_rank(_one_run(names, "truncate"), settings, show)
    print(f"\nThe smallest rank that keeps the accuracy on {result.examples:,} validation examples is {result.rank}.")
    ess = f"{result.ess:.1f} on average and {result.peak_ess:.1f} at its peak"
    print(f"Per channel, ESS is {ess}, causal ESS {result.causal_ess:.1f} and TSS {result.tss}.")


def distill(names: list[str], settings: Settings) -> None:
    fit_student(_one_run(names, "distill"), **settings)


def convert(names: list[str], settings: Settings) -> None:
    from zoo.conversion import command

    if len(names) != 1 or not settings.keys() >= {"mixer", "text", "out"}:
        raise InputError(f"Name a model, a mixer, a text and a folder, as in: {command.EXAMPLE}")
    command.convert(names[0], **settings)


def _one_run(names: list[str], command: str) -> str:
    if len(names) != 1:
        raise InputError(f"Name one run folder, as in: zoo {command} runs/my-run")
    return names[0]


def predict(names: list[str], settings: Settings) -> None:
    predictor, files, out = _predictor_and_files(names, settings, "zoo predict runs/my-run new.fasta")
    if out is not None and out.suffix.lower() == ".bed":
        plain_console().print(f"Wrote {counted(write_bed(predictor, files, out), 'interval')} to {out}")
        return
    if out is not None:
        if out.suffix.lower() != ".csv":
            raise InputError(f"out= must name a .csv file, or for the tags of a genome a .bed file, not {out}.")
        plain_console().print(f"Wrote {counted(predicting.write_table(predictor, files, out), 'prediction')} to {out}")
        return
    _print_rows(predicting.in_words(predictor, files))


def score(names: list[str], settings: Settings) -> None:
    if "reference" in settings:
        settings["task.reference"] = settings.pop("reference")
    predictor, files, out = _predictor_and_files(names, settings, "zoo score runs/my-lm new.fasta out=scores.csv")
    rows = score_table(predictor, files)
    if out is None:
        _print_rows(
            ["" if cell is None else f"{cell:.8g}" if isinstance(cell, float) else str(cell) for cell in row]
            for row in rows
        )
    else:
        plain_console().print(f"Wrote {counted(write_csv(rows, out, files), 'score')} to {out}")


def explain(names: list[str], settings: Settings) -> None:
    from zoo.analysis import explain_page

    example, own = "zoo explain runs/my-run new.fasta out=page.html", parameters_of(ExplainOptions)
    options = ExplainOptions(**complete("", own, {key: settings.pop(key) for key in own if key in settings}))
    predictor, files, out = _predictor_and_files(names, settings, example)
    if out is None:
        raise InputError(f"Name a file for the page, as in: {example}")
    with writing_output(out, ".html", files) as stream:
        found = explanations(predictor, files, options)
        page = explain_page.render(
            found, Path(names[0]).resolve().name, is_regression=not predictor.objective.primary.is_share
        )
        stream.write(page.encode(errors="replace"))
    more = " records=N takes more." * (len(found) == options.records)
    plain_console().print(f"Explained {counted(len(found), 'record')}.{more} Open {out} in a browser.")


def _print_rows(rows: Iterable[Sequence[str]]) -> None:
    for words in rows:
        print(*(printable(word).replace("\n", " ") for word in words), sep="\t")


def embed(names: list[str], settings: Settings) -> None:
    example = "zoo embed runs/my-run new.fasta out=vectors.npy"
    predictor, files, out = _predictor_and_files(names, settings, example)
    if out is None:
        raise InputError(f"Name a file for the vectors, as in: {example}")
    plain_console().print(f"Wrote an array of {predicting.write_embeddings(predictor, files, out)} to {out}")


def _predictor_and_files(
    names: list[str], settings: Settings, example: str
) -> tuple[Predictor, list[str], Path | None]:
    if len(names) < 2:
        raise InputError(f"Name a run folder and some files, as in: {example}")
    out = settings.pop("out", None)
    return predicting.open_predictor(names[0], settings), names[1:], None if out is None else user_path(out)


def audit(names: list[str], settings: Settings) -> None:
    if not names:
        raise InputError("Name some runs, or a pretrained model: zoo audit runs/my-run, or zoo audit hf:NAME text=FILE")
    say = plain_console().print
    reports, out = auditing.audit(names, settings, lambda report: say(f"{report}\n"))
    if len(reports) > 1:
        say(f"{comparison(reports)}\n")
    say(f"{in_words(*reports)}\n")
    say(f"Open {out / auditing.PAGE} in a browser. The numbers are in {out / auditing.DATA}.")

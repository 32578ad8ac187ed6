"""Define the subcommands, their help and the exit codes. Nothing here loads torch, so help comes at once."""

import argparse
import io
import shlex
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import metadata

from zoo.utils.errors import InputError, MissingOptionError, is_out_of_memory, unknown
from zoo.utils.formatting import printable
from zoo.utils.words import as_words

EXAMPLES = """examples:
  zoo train mixer=orchid                       train on associative recall; needs no download
  zoo train task=classify task.path=my.fasta   train on your own sequences, series or texts
  zoo list                                     the mixers and tasks
  zoo list orchid                              one's options and their defaults
  zoo eval runs/my-run
  zoo predict runs/my-run new.fasta out=predictions.csv
  zoo audit runs/my-run                        how much memory each layer uses
  zoo leaderboard suite=smoke                  train, audit and rank the six mixers

`zoo COMMAND --help` says more."""

MULTIRUN = ("-m", "--multirun")

# name: (summary, arguments, examples)
COMMANDS = {
    "list": (
        "show the mixers, tasks and backends, or the options of one",
        "[NAME ...] [plugins=[FILE.py]]",
        """  zoo list
  zoo list orchid speech model trainer""",
    ),
    "train": (
        "train a mixer on a task; the same command again resumes it",
        "[-m] [mixer=orchid] [task=recall] [init=RUN] [seed=0] [out=DIR] [plugins=[FILE.py]] [SECTION.OPTION=VALUE]",
        """  zoo train mixer=orchid
  zoo train mixer=orchid mixer.transform=dft task.vocab=40 seed=1
  zoo train mixer=gla task=classify task.path=train.csv task.test_path=test.csv out=runs/gla
  zoo train task=regress task.path=assay.parquet task.input=sequence task.target=[ph,tm]
  zoo train task=tag task.path=genome.fa task.annotation=genes.gff task.features=[CDS]
  zoo train mixer=[mamba,attention] model.depth=4 mixer.attention.window=32
  zoo train init=runs/pretrained task=classify task.path=train.csv
  zoo train init=hf:sentence-transformers/all-MiniLM-L6-v2 task=classify task.path=train.csv
  zoo train mixer=mine plugins=[mine.py]
  zoo train -m mixer=orchid,hyena seed=0,1,2 hydra/launcher=joblib

-m sweeps every combination, and out= is then the runs' parent.
The sections are mixer, task, model and trainer. `zoo list NAME` shows the options of each.""",
    ),
    "eval": (
        "score a run on its validation and test data, or on new labelled files",
        "RUN [FILE_OR_DIR ...] [task.path=DIR] [task.length=N] [plugins=[FILE.py]] [trainer.device=cpu]",
        """  zoo eval runs/my-run                    task.path= says where its data has moved
  zoo eval runs/my-run new.fasta          every record that it was not trained on
  zoo eval runs/my-run new.csv task.target=class    where a column has another name than in training
  zoo eval runs/my-run task.length=8192   longer examples of its task; trainer.eval_examples= caps their number
  zoo eval runs/my-run task.pairs=32      an mqar run on more pairs""",
    ),
    "predict": (
        "predict a class, a number or tags for every record of some files",
        "RUN FILE_OR_DIR ... [out=FILE.csv|FILE.bed] [task.OPTION=VALUE] [trainer.device=cpu] [plugins=[FILE.py]]",
        """  zoo predict runs/my-run new.fasta out=predictions.csv    id, prediction and the probabilities
  zoo predict runs/my-run cat.png dog.jpg                  the likeliest labels, separated by tabs
  zoo predict runs/my-run new.csv task.input=dna           where a file differs from the training data
  zoo predict runs/genes genome.fa out=genes.bed           a run of tag on a whole genome

The options of task are input, id, time, reference, format, encoding, header, max_length and channels_first.""",
    ),
    "embed": (
        "give a vector for every record of some files",
        "RUN FILE_OR_DIR ... out=FILE.npy [task.OPTION=VALUE] [trainer.device=cpu] [plugins=[FILE.py]]",
        "  zoo embed runs/my-run new.fasta out=vectors.npy    (records, dim), in the files' order",
    ),
    "score": (
        "give the log-likelihood of every record under a run of lm or mlm, or the effect of every variant",
        "RUN FILE_OR_DIR ... [reference=GENOME.fa] [out=FILE.csv] [task.OPTION=VALUE] [plugins=[FILE.py]]",
        """  zoo score runs/my-lm new.fasta out=scores.csv                         in nats
  zoo score runs/my-lm variants.vcf reference=genome.fa out=effects.csv    ALT minus REF""",
    ),
    "explain": (
        "show on one page which positions decided each prediction",
        "RUN FILE_OR_DIR ... out=FILE.html [OPTION=VALUE] [task.OPTION=VALUE] [plugins=[FILE.py]]",
        """  zoo explain runs/my-run new.fasta out=page.html

options:
  records=20     how many, from the start of the files
  target=NAME    the class, label or number to explain, in place of the predicted one
  position=N     for a run of tag: whose tag to explain, counted from 1; the middle by default""",
    ),
    "generate": (
        "continue a text with a language-model run",
        "RUN prompt=TEXT [tokens=200] [samples=1] [temperature=0.8] [top_k=N] [seed=0] [plugins=[FILE.py]]",
        """  zoo generate runs/my-lm prompt="To be, or"
  zoo generate runs/my-lm prompt=ROMEO: temperature=0  always the likeliest token""",
    ),
    "export": (
        "write a run as a folder that transformers or ONNX Runtime loads",
        "RUN out=DIR [format=onnx] [plugins=[FILE.py]]",
        "  zoo export runs/my-run out=my-model    then: import zoo.hf; AutoModel.from_pretrained('my-model')\n"
        "  zoo export runs/my-run out=my-model format=onnx    writes my-model/model.onnx",
    ),
    "audit": (
        "measure the effective state-size (ESS) of runs or pretrained models",
        "RUN ... | hf:MODEL text=FILE|image=DIR|audio=DIR  [out=DIR] [OPTION=VALUE ...]",
        """  zoo audit runs/my-run
  zoo audit runs/orchid runs/mamba runs/attention out=comparison
  zoo audit hf:distilbert/distilgpt2 text=story.txt tokens=96
  zoo audit hf:openai/whisper-tiny audio=talk.wav

options:
  inputs=N  channels=N|all  cuts=[I,J]|all  seed=N    what is sampled
  tokens=N                                            the length of each stretch of a text or of audio
  seconds=S  memory=BYTES                             the budget
  method=exact|estimated|windowed|jacobian            in place of the auditor's choice
  tol=[1e-3,1e-2]  relative=true                      for tolerance-ESS
  saturated=0.7  collapsed=0.1                        the shares of a fixed state for the reading
  untrained=true|false                                also audit the model as it was before training
  plugins=[FILE.py]  task.path=DIR  trainer.device=cpu""",
    ),
    "truncate": (
        "find the smallest rank of state that keeps a recurrent run's accuracy",
        "RUN [keep=0.99] [examples=200] [task.path=DIR] [plugins=[FILE.py]] [trainer.device=cpu]",
        """  zoo truncate runs/gla
  zoo truncate runs/mamba keep=0.95 examples=100       keep is a share of the accuracy with the whole state""",
    ),
    "distill": (
        "fit a run with a smaller state to a recurrent run; the same command again resumes it",
        "RUN [state_size=N] [out=DIR] [trainer.OPTION=VALUE ...] [task.path=DIR] [plugins=[FILE.py]]",
        """  zoo distill runs/gla                                 the teacher's ESS suggests the size
  zoo distill runs/mamba state_size=4 trainer.max_steps=1500 out=runs/small""",
    ),
    "convert": (
        "replace the attention of a pretrained model with a mixer; the same command again resumes it",
        "hf:NAME mixer=NAME text=FILE out=RUN [keep=N | layers=[0,2]] [mixer.OPTION=VALUE] [trainer.OPTION=VALUE]",
        """  zoo convert hf:sentence-transformers/all-MiniLM-L6-v2 mixer=orchid text=wiki.txt out=runs/orchid
  zoo convert hf:distilbert/distilgpt2 mixer=hyena text=wiki.txt keep=3 out=runs/hybrid

options:
  keep=N                 this many layers stay attention, chosen by measurement
  layers=[0,2]           or the layers to replace, counted from 0
  trainer.max_steps=N    more steps come closer to the teacher
  task.length=128  task.encoding=NAME  task.input=COLUMN  seed=N  plugins=[FILE.py]""",
    ),
    "leaderboard": (
        "train, audit and rank the mixers of a suite; the same command again continues it",
        "suite=NAME|FILE.yaml [out=DIR] [OPTION=VALUE ...]",
        """  zoo leaderboard suite=smoke
  zoo leaderboard suite=cpu cifar10.path=my_images speech.path=my_clips
  zoo leaderboard suite=smoke add=[mine] plugins=[mine.py]
  zoo leaderboard suite=glue data=glue_data mixers=[hf:distilbert/distilbert-base-uncased,runs/converted]
  zoo leaderboard suite=paper list=true
  zoo leaderboard suite=paper hydra/launcher=submitit_slurm \\
    hydra.launcher.gpus_per_node=1 hydra.launcher.timeout_min=1440

options:
  mixers=[A,B]  add=[C]  tasks=[T]                    in place of the suite's, beside them, a few of them
  add=[hf:NAME,runs/RUN]                              rows that start from a pretrained model, or from a run
  seeds=[0,1,2]  lrs=[2e-3,6e-3]
  pretrained_lrs=[3e-5,1e-4]                          the rates of pretrained rows; null takes that of zoo train
  data=DIR                                            the folder of a suite's files, if it asks for one
  budget=converge|fixed                               train until runs level off, or all for trainer.max_steps
  model.OPTION=VALUE  trainer.OPTION=VALUE            for every run; a higher trainer.max_steps extends runs at the cap
  TASK.OPTION=VALUE                                   for one task, as in speech.path=DIR or mqar.trainer.max_steps=9000
  skip=null                                           also train the cells that the suite skips for their cost
  note=TEXT                                           shown under the tables, such as a caveat about the data
  list=true                                           show the jobs, and run none
  estimate=true                                       time a step of each mixer, say what the rest costs, and stop
  retime=true                                         measure the speeds again""",
    ),
    "report": (
        "draw a figure and write a table from the runs of suites or sweeps",
        "DIR ... [x=state_bytes] [y=accuracy] out=DIR",
        """  zoo report leaderboards/smoke out=figure    figure.pdf, figure.png, table.tex and runs.csv
  zoo report runs x=trainer.lr y=validation.loss out=figure
  zoo report leaderboards/tradeoff x=[state_bytes,total_ess] out=figure    side by side

x and y are columns of runs.csv: any setting, any score, or params, state_bytes, ess, total_ess, steps or seconds.""",
    ),
    "bench": (
        "time mixers by length, in training, on a prompt and in decoding, with their peak memory",
        "[mixers=[NAME,...]] [lengths=[L,...]] [plugins=[FILE.py]] out=DIR [OPTION=VALUE ...]",
        """  zoo bench out=bench    six mixers at lengths 256, 1024 and 4096; writes bench.csv, bench.pdf and bench.png
  zoo bench mixers=[orchid,mine] lengths=[1024,8192] plugins=[mine.py] out=bench
  zoo bench "mixers=[gla,{name:gla,state_size:64}]" phases=[decoding] model.dim=256 out=bench

options:
  mixer.OPTION=VALUE  mixer.NAME.OPTION=VALUE         for every mixer that takes it, or for one
  model.dim=64                                        the width
  phases=[training,prompt,decoding]
  batch_size=1  tokens=N                              sequences in a batch, or tokens in it at every length
  seconds=3                                           for the turns of one phase at one length
  max_seconds=10                                      a mixer whose pass would take longer is too slow
  trainer.device=cpu|cuda  trainer.precision=fp32|bf16|fp16""",
    ),
    "tune": (
        "check and time the GPU kernels ahead of their first use",
        "[mixers=[NAME,...]] [lengths=[L,...]] [dtypes=[bfloat16,float16,float32]] [dim=D] [batch_size=B] [again=true]",
        """  zoo tune    six mixers at 17 lengths from 128 to 131074, in bfloat16, at dim=64 and batch_size=32
  zoo tune mixers=[orchid] lengths=[16000] dtypes=[float32] dim=128 batch_size=32""",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. It exits with 2 for bad input, 1 for a failure of the machine, and 130 when interrupted."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no "↗"
    parser = _parser()
    try:
        if argv and argv[0] not in COMMANDS and not argv[0].startswith("-"):
            raise unknown("command", argv[0], COMMANDS)
        multirun = argv[:1] == ["train"] and not set(MULTIRUN).isdisjoint(argv)  # anywhere among the settings
        parsed, flags = parser.parse_known_args([word for word in argv if not (multirun and word in MULTIRUN)])
        if flags:
            raise InputError(f"There is no flag {flags[0]}. Write settings as key=value, as in mixer=orchid.")
        if parsed.command is None:
            parser.print_help()
            return 0
        from zoo.cli import commands

        with warnings.catch_warnings():
            show_once = cache(_show_warning)  # each run of a suite reads the same files
            warnings.showwarning = lambda message, *where, **more: show_once(str(message))
            commands.run(parsed.command, parsed.words, multirun)
    except MissingOptionError as error:
        kept = [word for word in argv if word.partition("=")[0] not in error.options]
        return _fail(f"error: {error.cause}\n\n  {shlex.join(['zoo', *kept, *as_words(error.options)])}\n", 2)
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except KeyboardInterrupt as interrupt:
        return _fail(str(interrupt) or "Interrupted. Nothing saved is lost.", 130)
    except BrokenPipeError:
        return 1
    except OSError as error:
        return _fail(f"error: {error}", 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail("error: Out of memory. Raise trainer.accumulate, or use a smaller model or task.", 1)
    return 0


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="zoo", description="Train and compare sequence mixers.", epilog=EXAMPLES, formatter_class=raw
    )
    parser.add_argument("--version", action="version", version=f"mixer-zoo {metadata.version('mixer-zoo')}")
    subparsers = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (summary, arguments, examples) in COMMANDS.items():
        command = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"zoo {name} {arguments}",
            epilog=f"examples:\n{examples}",
            formatter_class=raw,
        )
        command.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    return parser


def _show_warning(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)


def _fail(message: str, code: int) -> int:
    print(printable(message), file=sys.stderr)
    return code

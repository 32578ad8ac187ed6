"""Choose the reader of a file's format. A reader takes a path and `ReadOptions`, and yields a `Row` for each record."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from zoo.data.sources.formats import arff, arrays, conll, delimited, fasta, jsonl, lines, parquet, ts, workbook
from zoo.data.sources.formats.genomes import annotated, features, intervals
from zoo.data.sources.rows import UNNAMED, ReadOptions, Row, plain_name
from zoo.utils.errors import EncodingError, InputError, MissingOptionError
from zoo.utils.io import ending, read_text_chunks


class Format(NamedTuple):
    read: Callable[[Path, ReadOptions], Iterator[Row]]
    endings: tuple[str, ...]


def _read_fasta(path: Path, options: ReadOptions) -> Iterator[Row]:
    return (annotated if options.annotation else fasta).read(path, options)


FORMATS = {
    "parquet": Format(parquet.read, (".parquet",)),
    "csv": Format(delimited.read, (".csv",)),
    "tsv": Format(delimited.read, (".tsv", ".tab")),
    "jsonl": Format(jsonl.read, (".jsonl", ".ndjson", ".json")),
    "fasta": Format(_read_fasta, fasta.ENDINGS),
    "fastq": Format(fasta.read_fastq, (".fastq", ".fq")),
    "bed": Format(intervals.read, features.BED_ENDINGS),
    "conll": Format(conll.read, (".conll", ".conllu", ".bio", ".iob", ".iob2")),
    "ts": Format(ts.read, (".ts",)),
    "numpy": Format(arrays.read, (".npy", ".npz")),
    "arff": Format(arff.read, (".arff",)),
    "xlsx": Format(workbook.read, (".xlsx", ".xlsm")),
    "ucr": Format(lines.read_ucr, ()),
    "lines": Format(lines.read, ()),
}
BY_ENDING = {suffix: name for name, format in FORMATS.items() for suffix in format.endings}
SEQUENCES = ("fasta", "fastq")
STARTS = {
    "fasta": re.compile(r"\s*+([;#].*\n\s*+)*+(>.*\n\s*+)++(([A-Za-z]{10} )++|(?=[A-Za-z*-]))[A-Za-z*-]*+ *+(\n|$)"),
    "fastq": re.compile(r"\s*+@.*\n[A-Za-z.]++\n\+"),
    "conll": re.compile(r"\s*+(-DOCSTART-|(\S++([ \t]\S++(?=[ \t]\S))*+[ \t](O|[BIES]-\S++) *+\n){2,}+[ \t]*+\n\S)"),
}
UCR_NAME, NUMBERS = re.compile(r"_(TRAIN|TEST)(\.|$)"), re.compile(r"([-+\d.eE,\t ]|NaN)+\n")


def format_of(path: Path, options: ReadOptions) -> str | None:
    """Return the format that the user named, or else that of the file's start or its ending."""
    by_ending = BY_ENDING.get(ending(path.name))
    if options.format or by_ending not in (None, "csv", "tsv"):
        return options.format or by_ending
    start = ""
    with suppress(InputError), closing(read_text_chunks(path, options.encoding or "latin1")) as chunks:
        start = next(chunks)
    if by_start := next((name for name, pattern in STARTS.items() if pattern.match(start)), None):
        return by_start
    is_plain = options.header is not None or any(map(UNNAMED.fullmatch, options.known))  # the user goes by columns
    if UCR_NAME.search(path.name) and not is_plain and (first := NUMBERS.match(start)):
        return by_ending if first[0].lstrip(",\t").replace("\t", ",").startswith("0,1,2,3,") else "ucr"
    names = re.split("[\t,;]", start[:1000].partition("\n")[0])
    return by_ending or ("csv" if any(plain_name(name.strip('"')) in options.known for name in names) else None)


def read(path: Path, format: str, options: ReadOptions) -> Iterator[Row]:
    try:
        yield from FORMATS[format].read(path, options)
    except EncodingError as error:
        raise offer_encoding(error) from None


def offer_encoding(error: EncodingError) -> InputError:
    cause = f"{error} Or name its encoding, such as that of Excel's CSV files on Western Windows."
    return MissingOptionError(cause, {"task.encoding": "cp1252"})

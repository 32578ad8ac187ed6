"""Read BED intervals as records, each with its letters from the reference genome."""

from collections.abc import Iterator
from pathlib import Path

from zoo.data.sources.formats.fasta import PART
from zoo.data.sources.formats.genomes.features import read_bed
from zoo.data.sources.formats.genomes.reference import Reference, reverse_complement
from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.utils.errors import InputError, MissingOptionError


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yield a row for each interval, with `id`, `sequence`, `label` (BED's name), `score`, `column7` and so on.

    An interval on the minus strand gives its reverse complement.
    """
    if options.reference is None:
        raise MissingOptionError(f"{path} names intervals, and needs their genome.", {"task.reference": "genome.fa"})
    reference, origin = Reference(options.reference, options.encoding), Origin(str(path), ".")
    for name, start, end, label, strand, fields, where in read_bed(path, options.encoding):
        reference.check_has(name, end, where)
        if end - start > PART:
            raise InputError(f"{where} spans over {PART:,} bases. Split it.")
        letters = reference.fetch(name, start, end)
        cells = {
            "id": f"{name}:{start}-{end}" + (f"({strand})" if strand else ""),
            "sequence": reverse_complement(letters) if strand == "-" else letters,
        }
        others = {"label": label} | {
            "score" if n == 5 else f"column{n}": fields[n - 1] for n in range(5, len(fields) + 1) if n != 6
        }
        cells |= {column: cell for column, cell in others.items() if cell not in ("", ".")}
        yield Row(cells, origin, where.removeprefix(f"{path}, "), span=reference.span(name, start, end))

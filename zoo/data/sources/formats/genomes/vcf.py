"""Read the variants of a VCF file, and check them against the reference genome."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zoo.data.sources.formats.genomes.features import numbered_lines, split_fields, whole_number
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.utils.errors import InputError

BASES = re.compile("[ACGT]+")
AS_IN_VCF = str.maketrans("URYSWKMBDHV", "TACCAGACAAA")  # the specification writes a code as its first base


class Variant(NamedTuple):
    name: str
    chromosome: str
    start: int
    ref: str
    alt: str

    @property
    def has_known_bases(self) -> bool:
        """Test whether both alleles are spelt out in A, C, G and T, unlike `N`, `<DEL>`, `*` or a breakend."""
        return all(BASES.fullmatch(allele.replace("U", "T")) for allele in (self.ref, self.alt))


def read_variants(path: Path, reference: Reference, encoding: str | None) -> Iterator[Variant]:
    """Yield a variant for each allele of ALT."""
    for where, line in numbered_lines(path, encoding):
        if line.lstrip('"').startswith("#"):
            continue
        if len(fields := split_fields(line)) < 5:
            raise InputError(f"{where} is not VCF, which starts with CHROM, POS, ID, REF and ALT, with tabs between.")
        chromosome, position, name, ref, alts = fields[:5]
        if (start := whole_number(position, "position", where) - 1) < 0 or not ref:
            raise InputError(f"{where} needs a REF, and a POS that counts from 1.")
        reference.check_has(chromosome, start + len(ref), where)
        letters = reference.fetch(chromosome, start, start + len(ref))
        if ref.upper() not in (letters, letters.translate(AS_IN_VCF), re.sub("[^ACGT]", "N", letters)):
            cause = f"{where}: REF is {ref[:40]}, and {reference.path} has {letters[:40]} at {chromosome}:{position}."
            raise InputError(f"{cause} The two files may be of different assemblies. POS counts from 1.")
        for alt in alts.split(","):
            own = f"{chromosome}:{position}:{ref}:{alt}" if name in (".", "") else name
            yield Variant(own, chromosome, start, letters, alt.upper() if alt.isalpha() else alt)

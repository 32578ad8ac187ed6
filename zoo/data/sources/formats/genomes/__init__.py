"""Read a genome, and the formats that name places on it: BED, GFF and VCF.

Inside the library, a place counts from 0 and its end is left out, as in BED. GFF and VCF count from 1.
"""

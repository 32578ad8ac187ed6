import random

SMALL = {"dim": 16, "depth": 2}
BRIEFLY = {"max_steps": 4, "eval_every": 4, "quiet": True}


def other_strand(letters):
    return "".join({"A": "T", "C": "G", "G": "C", "T": "A", "N": "N"}[letter] for letter in reversed(letters))


def random_dna(size, seed=0):
    return "".join(random.Random(seed).choices("ACGT", k=size))


def write_fasta(path, sequences):
    lines = [
        line
        for name, text in sequences.items()
        for line in (f">{name} notes", *(text[n : n + 70] for n in range(0, len(text), 70)))
    ]
    path.write_text("\n".join(lines) + "\n")
    return path


def read_bed(path):
    return [
        (name, int(a), int(b), *rest)
        for name, a, b, *rest in (line.split("\t") for line in path.read_text().splitlines())
    ]

import random

import pytest
import torch

from zoo.tasks.text import LanguageModel, MaskedLanguageModel


@pytest.mark.parametrize("kind", [LanguageModel, MaskedLanguageModel])
@pytest.mark.parametrize(("alphabet", "is_scored"), [("ACGT", False), ("ACDEFGHIKLMPQRSTVWY", True)])
def test_n_is_scored_in_proteins_and_not_in_dna(kind, alphabet, is_scored, in_tmp):
    records = ["".join(random.Random(n).choices(alphabet, k=60)) + "N" * 30 for n in range(40)]
    (in_tmp / "records.fa").write_text("".join(f">r{n}\n{record}\n" for n, record in enumerate(records)))
    splits, generator = kind(path=in_tmp / "records.fa", length=8).load(0), torch.Generator().manual_seed(0)
    drawn = [splits["train"](1, generator) for _ in range(40)]
    assert all((batch.targets >= 0).any() for batch in drawn)
    for batches in (drawn, list(splits["test"].batches())):
        assert any(ord("N") in batch.inputs for batch in batches)
        assert any(ord("N") in batch.targets for batch in batches) == is_scored

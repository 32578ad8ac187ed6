import torch

from zoo.models.heads import mean_over_positions


def test_a_mean_in_float16_does_not_overflow():
    x, mask = torch.full((1, 70_000, 1), 3, dtype=torch.float16), torch.arange(70_000)[None] > 9
    for mean in (mean_over_positions(x, mask), mean_over_positions(x, None)):
        assert (mean.item(), mean.dtype) == (3, torch.float16)

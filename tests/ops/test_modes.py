import pytest
import torch

from zoo.ops.fftconv.modes import modal_taps


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 145])
def test_the_taps_are_the_sum_over_modes_whether_or_not_the_last_block_is_full(length):
    torch.manual_seed(0)
    rates = torch.complex(-0.1 * torch.rand(3, 4), torch.randn(3, 4)).to(torch.complex128)
    residues = torch.randn(2, 3, 4, dtype=torch.complex128)
    direct = torch.stack([2 * (residues * (rates * n).exp()).sum(-1).real for n in range(length)], dim=-1)
    torch.testing.assert_close(modal_taps(rates, residues, length), direct)

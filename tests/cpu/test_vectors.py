from typing import NamedTuple

import pytest
import torch

from zoo.ops.cpu.launching import Floats, Kernel, Output
from zoo.ops.cpu.scratch import broadcast
from zoo.ops.cpu.tensors import matrix
from zoo.ops.cpu.vectors import sum_rows


class Arguments(NamedTuple):
    table: Floats
    y: Output


@Kernel
def sums_of_tiles(job: int, scratch: object, a: Arguments) -> None:
    y = matrix(a.y, 0, 0)
    y[0, 0] = sum_rows(broadcast(a.table, 0, 3))
    y[1, 0] = sum_rows(broadcast(a.table, 0, 2))
    y[2, 0] = broadcast(a.table, 2)
    y[3, 0] = sum_rows(broadcast(a.table, 1, 3))


def test_tiles_of_several_sizes_do_not_share_their_code():
    y = torch.zeros(4, 5)
    sums_of_tiles(table=torch.tensor([1.0, 10, 100, 1000]), y=y, jobs=1, scratch=1, work=0)
    assert y.T.tolist() == [[111, 11, 100, 1110]] * 5


@pytest.mark.parametrize(
    "y", [torch.zeros(4, 10)[:, ::2], torch.zeros(4, 5).double(), torch.zeros(4, 5, device="meta")]
)
def test_an_output_that_a_kernel_cannot_write_is_refused(y):
    with pytest.raises(TypeError, match="A CPU kernel cannot take"):
        sums_of_tiles(table=torch.ones(4), y=y, jobs=1, scratch=1, work=0)

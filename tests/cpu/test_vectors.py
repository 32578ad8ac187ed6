from typing import NamedTuple
from uuid import uuid4

import pytest
import torch

from zoo.ops.cpu.launching import Floats, Kernel, Output
from zoo.ops.cpu.scratch import broadcast
from zoo.ops.cpu.tensors import matrix
from zoo.ops.cpu.vectors import sum_rows


class Arguments(NamedTuple):
    table: Floats
    y: Output


def sum_of_the_first(rows):
    def kernel(job: int, scratch: object, a: Arguments) -> None:
        matrix(a.y, 0, 0)[0, 0] = sum_rows(broadcast(a.table, 0, rows))

    kernel.__name__ = f"sum_{uuid4().hex}"  # so that the cache does not spare it the compiler
    return Kernel(kernel)


def test_tiles_of_several_sizes_do_not_share_their_code():
    for rows, expected in [(3, 111), (2, 11), (3, 111)]:
        sum_of_the_first(rows)(table=torch.tensor([1.0, 10, 100]), y=(y := torch.zeros(5)), jobs=1, scratch=1, work=0)
        assert y.tolist() == [expected] * 5


@pytest.mark.parametrize(
    "y", [torch.zeros(4, 10)[:, ::2], torch.zeros(4, 5).double(), torch.zeros(4, 5, device="meta")]
)
def test_an_output_that_a_kernel_cannot_write_is_refused(y):
    with pytest.raises(TypeError, match="A CPU kernel cannot take"):
        sum_of_the_first(2)(table=torch.ones(4), y=y, jobs=1, scratch=1, work=0)

import numpy as np
import pytest

from zoo.data.codecs.series import mean_and_std


def test_round_off_is_no_deviation_but_a_small_signal_is():
    single = np.float32(0.7)
    columns = [
        (0.7, np.nextafter(0.7, 1)),
        (single, np.nextafter(single, np.float32(1))),
        (1e9, 1e9 + 0.25),
        (0, 2e-30),
    ]
    assert mean_and_std([np.array(columns, np.float64).T], 4)[1] == pytest.approx([1, 1, 0.125, 1e-30], abs=0)

"""That the benchmarks run and count correctly, at sizes where their times mean nothing."""

import json

import pytest
import torch

from benchmarks import convolution, layers, speed
from zoo.profiling import peak_mib


def test_peak_memory_counts_temporaries_and_not_what_was_there():
    held = torch.ones(2**20)  # 4 MiB
    assert peak_mib(lambda: [((held + 1) * 2).sum() for _ in range(3)], held.device) == 8


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would take the GPU's shapes")
def test_the_speed_benchmark_writes_its_data_and_its_plot(in_tmp, monkeypatch):
    monkeypatch.setattr(convolution, "CPU_SHAPES", [(4, 64, 512)])
    monkeypatch.setattr(convolution, "in_new_process", lambda work, *arguments: work(*arguments))
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda: 2 * function())
    monkeypatch.setattr(layers, "LENGTHS", [16, 32])
    monkeypatch.setattr(layers, "WIDTH_AND_TOKENS", {"cpu": (8, 256)})
    monkeypatch.setattr("sys.argv", ["speed"])
    speed.main()
    report = json.loads((in_tmp / "speed-cpu.json").read_text())
    for row in report["convolution"]:
        assert set(row["ms"]) == {"torch", "torch-fftconv", "autograd", "floor"}
        assert "is off by" in row["left_out"]["compiled autograd"]
        assert 1.5 <= row["saved_mib"]["torch"] <= row["saved_mib"]["autograd"] / 2
    assert [set(row["ms"]) for row in report["layers"]] == [set(layers.MIXERS)] * 2
    assert (in_tmp / "speed-cpu.png").stat().st_size > 10_000

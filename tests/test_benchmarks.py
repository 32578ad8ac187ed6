"""That the benchmarks run and count correctly, at sizes where their times mean nothing."""

import json

import pytest
import torch

import zoo
from benchmarks import convolution, gpu, orchid_context, padding, speed, step
from tests.helpers import ROOT
from zoo.runs.model import count_parameters
from zoo.settings.plugins import load_plugins
from zoo.utils.profiling import peak_bytes, peak_mib


def test_peak_memory_counts_temporaries_and_not_what_was_there():
    held = torch.ones(2**20)  # 4 MiB
    assert peak_mib(lambda: [((held + 1) * 2).sum() for _ in range(3)], held.device) == 8


def test_peak_memory_counts_what_a_preparation_keeps_and_not_its_temporaries():
    kept = []

    def prepare():
        kept.append(torch.ones(2**20)[:1000].clone())

    assert peak_bytes(lambda: torch.empty(500), torch.device("cpu"), prepare) == 4 * 1500


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would take the GPU's shapes")
def test_the_speed_benchmark_writes_its_data_and_its_plot(in_tmp, monkeypatch):
    monkeypatch.setitem(convolution.SHAPES, "cpu", [(4, 64, 512)])
    monkeypatch.setattr(convolution, "in_new_process", lambda work, *arguments: work(*arguments))
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda: 2 * function())
    monkeypatch.setitem(padding.SHAPES, "cpu", [(4, 16, 8)])
    monkeypatch.setattr(step, "MIXERS", ())
    monkeypatch.setattr("sys.argv", ["speed", "--plain-allocator"])
    speed.main()
    report = json.loads((in_tmp / "speed-cpu.json").read_text())
    for row in report["convolution"]:
        assert set(row["ms"]) == {"numba", "torch", "torch-fftconv", "autograd", "floor"}
        assert "is off by" in row["left_out"]["compiled autograd"]
        assert 1.5 <= row["saved_mib"]["numba"] <= row["saved_mib"]["autograd"] / 2
    assert set(report["padding"][0]["ms"]) == {"padded", "unpadded"}
    assert (in_tmp / "speed-cpu.png").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton does not interpret beside a GPU")
def test_a_dry_run_of_the_gpu_command_times_every_contender(in_tmp, monkeypatch, capsys):
    assert sum(gpu.SECONDS.values()) < 470
    monkeypatch.setattr(gpu, "SECONDS", dict.fromkeys(gpu.SECONDS, 600))
    monkeypatch.setattr("sys.argv", ["gpu", "--dry-run"])
    assert gpu.main() == 0, capsys.readouterr().out
    report = json.loads((in_tmp / "speed-gpu.json").read_text())
    assert [row["left_out"] for part in speed.PARTS for row in report[part] if row["left_out"]] == []
    assert all({"triton", "torch", "floor"} <= set(row["ms"]) for row in report["convolution"] + report["ops"])
    statuses = [row["status"] for row in gpu.layer_rows(in_tmp / "speed-gpu.json")]
    assert statuses == ["timed"] * len(gpu.MIXERS + gpu.PEERS)
    assert len(gpu.goals(in_tmp / "speed-gpu.json")) == 1 + len(convolution.GPU_WEIGHTS) + len(gpu.MIXERS)


@pytest.mark.parametrize("context", orchid_context.CONTEXTS)
def test_the_context_task_is_answered_from_both_sequences(context):
    sequences, answers = orchid_context.examples(50, context, 48, torch.Generator().manual_seed(0))
    question, pairs = sequences if context == "pairs" else reversed(sequences)
    is_asked = pairs[:, 0::2] == question[question != orchid_context.BLANK][:, None]
    assert torch.equal(pairs[:, 1::2].gather(1, is_asked.int().argmax(1, keepdim=True))[:, 0], answers)
    for reader in orchid_context.READERS:
        model = orchid_context.Model(reader)
        assert not torch.allclose(model(*sequences), model(sequences[0], sequences[1].flip(0)))


def test_the_context_benchmark_scores_every_reader_beside_guessing(in_tmp, monkeypatch):
    monkeypatch.setattr("sys.argv", ["orchid_context", "--scale", "smoke"])
    monkeypatch.setattr(orchid_context, "TEST_EXAMPLES", 100)
    orchid_context.main()
    findings = json.loads((in_tmp / "studies/orchid-context-smoke.json").read_text())["findings"]
    scores = findings["the pairs as a context of 48"]
    assert list(scores) == [*orchid_context.READERS, "guessing"]
    assert 0 < scores["orchid"]["value"] < scores["guessing"] < 0.5  # untrained


def test_the_2d_plugin_has_1d_orchids_size_and_refuses_to_read_its_targets(own_registries):
    load_plugins(ROOT / "benchmarks/orchid2d_plugin.py")
    flat, grid = (count_parameters(zoo.create_mixer(name, dim=64, seq_len=64)) for name in ("orchid", "orchid2d"))
    assert grid == pytest.approx(flat, rel=0.01)
    with pytest.raises(ValueError, match="whole square grid"):
        zoo.create_mixer("orchid2d", dim=8, seq_len=16, causal=True)

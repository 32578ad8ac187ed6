"""What the code assumes about the machine, with stand-ins for other machines."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from zoo.runs import devices
from zoo.settings.schema import TrainerOptions
from zoo.utils import io, system


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/slurm/job_7/step_0\n", "slurm/job_7/memory.max"),
        ("0::/\n", "memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job_7/step_0\n", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_any_enclosing_cgroup_counts(own, file, tmp_path, monkeypatch):
    for name, content in (("own", own), (file, "12345\n"), ("slurm/job_7/step_0/memory.max", "max\n")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    assert system.available_bytes() == 12345


@pytest.mark.parametrize("most", [2**31 - 1, 2**25, 0])
def test_the_trim_threshold_is_raised_only_with_the_mmap_threshold(most, monkeypatch):
    settings = {}

    def mallopt(setting, value):
        is_refused = setting == system.M_MMAP_THRESHOLD and value > most
        return 0 if is_refused else settings.update({setting: value}) or 1

    monkeypatch.setattr(system.platform, "libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr(system.ctypes, "CDLL", lambda name: SimpleNamespace(mallopt=mallopt))
    system.keep_freed_memory()
    assert settings == ({system.M_MMAP_THRESHOLD: most, system.M_TRIM_THRESHOLD: 2**31 - 1} if most else {})


def test_processes_on_a_mac_never_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(
        devices, "PrivateAccelerator", lambda cpu, **options: SimpleNamespace(num_processes=2 if cpu else 1)
    )
    assert devices.start_accelerator(TrainerOptions()).num_processes == 2
    with pytest.raises(ValueError, match="would train alone"):
        devices.start_accelerator(TrainerOptions(device="mps"))


def test_a_write_waits_for_a_reader_that_holds_its_file(tmp_path, monkeypatch):
    refusals, replace = iter([True, True, False]), Path.replace

    def as_on_windows(source, target):
        if next(refusals):
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    io.write_atomically(tmp_path / "board", "new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("board", "new")]

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from zoo.utils.io import cache_folder

with suppress(ImportError):  # tests/gpu runs without it
    from hypothesis import settings

    settings.register_profile("zoo", derandomize=True, max_examples=40, deadline=None, database=None)
    settings.load_profile("zoo")

if not torch.cuda.is_available():  # Triton reads this as it loads
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory, pytestconfig):
    """Only the compiled CPU kernels outlast a session. Their folder is named by their source."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        (kernels := pytestconfig.rootpath / ".pytest_cache/kernels").mkdir(parents=True, exist_ok=True)
        cache_folder("kernels").parent.mkdir(exist_ok=True)
        with suppress(OSError):  # Windows may refuse a link
            cache_folder("kernels").symlink_to(kernels, target_is_directory=True)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def own_registries(monkeypatch):
    """What a test registers is gone after it. Calling the fixture forgets it sooner."""
    from zoo.mixers.registry import MIXERS
    from zoo.tasks import TASKS

    built_in = {registry: dict(registry._constructors) for registry in (MIXERS, TASKS)}

    def forget():
        for registry, constructors in built_in.items():
            monkeypatch.setattr(registry, "_constructors", dict(constructors))

    forget()
    return forget


@pytest.fixture
def interpreter(monkeypatch):
    """Where kernels are interpreted: every address is checked, and new memory holds NaN."""
    if not torch.cuda.is_available():
        from tests.interpreter import set_up

        set_up(monkeypatch)
        torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def pretend_gpu(tmp_path, monkeypatch):
    """The backend `auto` takes the CPU for a GPU that it has not met yet."""
    from zoo.ops.dispatch import auto, hardware

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hardware, "is_cuda", lambda device: True)
    monkeypatch.setattr(auto, "DECISIONS", auto.Decisions())


@pytest.fixture(scope="session")
def real_data():
    if "ZOO_TEST_DATA" not in os.environ:
        pytest.skip("ZOO_TEST_DATA does not name a folder with real CIFAR-10 and speech")
    return Path(os.environ["ZOO_TEST_DATA"])


@pytest.fixture
def zoo_command(capsys, in_tmp):
    """Run the command in this process, and return its exit code, output and errors."""
    from zoo.cli import main

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run

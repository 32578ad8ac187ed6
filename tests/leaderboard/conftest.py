import pytest
import yaml

from tests.helpers import TINY, board_in
from zoo.leaderboard import running

SUITE = {"mixers": ["hyena", "identity"], "tasks": ["recall"], "settings": TINY, "seeds": [0, 1], "lrs": [1e-5, 3e-2]}


@pytest.fixture
def suite(in_tmp, zoo_command, own_registries):
    """Run a tiny suite with some fields changed. Returns the output and the cells by mixer."""

    def run(*words, **fields):
        (in_tmp / "tiny.yaml").write_text(yaml.safe_dump(SUITE | fields, sort_keys=False), encoding="utf-8")
        code, out, errors = zoo_command("leaderboard", "suite=tiny.yaml", "out=board", *words)
        assert "leaderboard.html" in out or "estimate=true" in words, errors
        cells = board_in(in_tmp / "board")["cells"]
        assert code == (2 if {cell["status"] for cell in cells} & {"failed", "killed", "out of memory"} else 0), errors
        return out, {cell["mixer"]: cell for cell in cells}

    return run


@pytest.fixture
def trained(monkeypatch):
    calls, run_job = [], running.run_job
    monkeypatch.setattr(running, "run_job", lambda folder, job: calls.append(job.settings) or run_job(folder, job))
    return calls

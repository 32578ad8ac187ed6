import json

import pytest

import zoo
from tests.helpers import TINY

pytestmark = pytest.mark.usefixtures("in_tmp")


def train(**options):
    return zoo.train(mixer=["gla", "attention"], trainer={"eval_every": 2, **options}, out="run", **TINY)


@pytest.mark.parametrize("options", [{"tensorboard": True}, {"trackers": "tensorboard"}])
def test_tensorboard_gets_the_curves(options):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train(**options)
    events = EventAccumulator(str(result.path / "tensorboard")).Reload().Scalars("validation/loss")
    assert [event.step for event in events] == [2, 4]
    assert events[-1].value == pytest.approx(result.validation["loss"])


@pytest.mark.slow
def test_wandb_offline(in_tmp, monkeypatch):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(in_tmp / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(dir=in_tmp) as own:
        result = train(trackers=["wandb"])
        assert (wandb.run is own, dict(own.config)) == (True, {})
    wandb.teardown()
    (file,) = result.path.glob("wandb/offline-run-*/*.wandb")
    logged = file.read_bytes()
    assert all(word in logged for word in (b"mixer-zoo", b"gla+attention", b"validation/loss"))
    assert json.dumps(result.test["loss"]).encode() in logged


@pytest.mark.slow
def test_mlflow_on_a_local_folder(in_tmp, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (in_tmp / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    result, client = train(trackers=["mlflow"]), mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("mixer-zoo").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["mixer_0.heads"]) == ("run", "FINISHED", "4")
    assert [point.step for point in client.get_metric_history(run.info.run_id, "validation/loss")] == [2, 4]
    assert run.data.metrics["test/loss"] == pytest.approx(result.test["loss"])

    with mlflow.start_run() as own:
        with pytest.raises(ValueError, match="diverged"):
            zoo.train(mixer="gla", trainer={"trackers": ["mlflow"], "lr": 1e30}, out="diverged", **TINY)
        assert mlflow.active_run().info.run_id == own.info.run_id
    (failed,) = client.search_runs([run.info.experiment_id], "attributes.run_name = 'diverged'")
    assert (failed.info.status, failed.data.tags["mlflow.parentRunId"]) == ("FAILED", own.info.run_id)


@pytest.mark.parametrize(("name", "message"), [("wanbd", "Did you mean 'wandb'"), ("aim", "pip install aim")])
def test_a_tracker_that_is_not_there_is_refused_before_any_work(name, message, in_tmp):
    with pytest.raises(ValueError, match=message):
        train(trackers=[name])
    assert list(in_tmp.iterdir()) == []

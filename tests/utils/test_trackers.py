"""mlflow and swanlab themselves, on local stores."""

import json
import socket
import threading

import pytest
from support import read_jsonl

from utils import trackers


@pytest.fixture(autouse=True)
def local_stores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "swanlab_home"))


def swanlab_run(path):
    """Its mean rewards by step, and the state that it ended in."""
    from google.protobuf.json_format import MessageToDict
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    reader = DataStoreReader()
    reader.open(path)
    records = [MessageToDict(Record.FromString(data)) for data in reader]
    scalars = [record["scalar"] for record in records if record.get("scalar", {}).get("key") == "reward/mean"]
    (state,) = [record["finish"]["state"] for record in records if "finish" in record]
    return {int(scalar["step"]): scalar["value"]["number"] for scalar in scalars}, state


def test_a_crash_is_marked_and_the_resume_continues_the_same_run(launch, tmp_path):
    import mlflow

    def only_run():
        experiment = store.get_experiment_by_name("it_s_mine")
        (run,) = store.search_runs([experiment.experiment_id])
        return run

    store = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    flags = """--logger mlflow swanlab --project "it's mine" --total-steps 6 --save-interval 2 --resume"""
    assert "an injected error" in launch(flags, fault="throw:3").fails()
    assert only_run().info.status == "FAILED"
    output = launch(flags + " --clip-high 0.3").succeeds()
    assert "warning: mlflow" not in output and "warning: swanlab" not in output

    run, steps = only_run(), read_jsonl(tmp_path / "run/metrics.jsonl")[1:]
    history = store.get_metric_history(run.info.run_id, "reward/mean")
    assert {point.step: point.value for point in history} == {step["step"]: step["reward/mean"] for step in steps}
    assert run.info.status == "FINISHED" and run.data.params["group_size"] == "4"

    run_id = json.loads((tmp_path / "run/run.json").read_text())["id"]
    crashed, finished = sorted((tmp_path / "run/swanlab").glob(f"run-*{run_id}/*.swanlab"))
    assert swanlab_run(crashed) == ({1: steps[0]["reward/mean"], 2: steps[1]["reward/mean"]}, "RUN_STATE_CRASHED")
    assert swanlab_run(finished) == ({step["step"]: step["reward/mean"] for step in steps[2:]}, "RUN_STATE_FINISHED")


def test_an_outage_ends_no_training_and_is_counted(train, monkeypatch, capsys):
    with socket.socket() as unused:  # bound, and not listening
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert len(train("--logger mlflow")) == 4
    said = capsys.readouterr().out
    assert said.count("mlflow did not take step") == 1 and "mlflow has missed 4 of 4 steps" in said


def test_a_server_that_never_answers_holds_no_step_up(train, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert len(train("--logger mlflow")) == 4
        assert "mlflow has missed 4 of 4 steps" in capsys.readouterr().out
        silent.close()
        for thread in [thread for thread in threading.enumerate() if "_work)" in thread.name]:
            thread.join(60)  # while the address is still this test's

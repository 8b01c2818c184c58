"""Secrets in flags are stored, logged and printed nowhere."""

import pytest
import support
from scripted_engine import write_task

import grpo_multistep as grpo
from utils import redaction
from utils.config import as_yaml, parse_args, settings
from utils.errors import RunError
from utils.redaction import hidden_command, hidden_flag, hide

FAULTS = support.ROOT / "tests/faults/tasks"


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


@pytest.mark.parametrize(
    "template",
    [
        "http://me:{}@host:8000/v1",
        "https://{}@host/v1",
        "url=postgres://me:{}@host/db",
        "https://host/v1?api-key={}&version=2",
        "api_key={}",
        "HF_TOKEN={}",
        "db_password={}",
        '{{"count": 3, "judge": {{"apiKey": "{}"}}}}',
        "headers={{Authorization: {}}}",
    ],
)
@pytest.mark.parametrize("secret", ["hunter2", "s3", "sk-A_b.c%40=="])
def test_a_secret_is_hidden_and_the_rest_stays(template, secret):
    assert hidden_flag("task_args", (template.format(secret),)) == [template.format("<hidden>")]
    assert secret not in hide(f"no reply from http://me:{secret}@host")


@pytest.mark.parametrize(
    "value",
    [
        "max_tokens=512",
        "cost_per_token=0.01",
        "eos_token=</s>",
        "answer_key=label",
        "http://host:80/a@b",
        "Say this password: no",
    ],
)
def test_what_only_looks_like_one_stays(value):
    assert hidden_flag("task_args", value) == value


def test_a_command_loses_the_secrets_of_any_flag():
    words = ["x.py", "--api-key", "a,b", "--hub-token=abc", "--task-args", "n=1", "password=a&b c", "--seed", "3"]
    hidden = ["x.py", "--api-key", "<hidden>", "--hub-token=<hidden>", "--task-args", "n=1", "password=<hidden>"]
    assert hidden_command(words) == [*hidden, "--seed", "3"]


def test_a_stored_config_reads_a_secret_from_its_variable_or_asks_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "open-sesame")
    path = tmp_path / "config.yaml"
    path.write_text(as_yaml(settings(grpo.Args(task_args=("api_key=open-sesame",)))))
    assert parse_args(grpo.Args, ["--config", str(path)]).task_args == ("api_key=open-sesame",)
    path.write_text(as_yaml(settings(grpo.Args(server_url=("http://me:typed-in@host",)))))
    with pytest.raises(RunError, match="--server-url had a secret, which was not stored"):
        parse_args(grpo.Args, ["--config", str(path)])


def test_no_file_of_a_run_or_of_wandb_has_a_secret_and_a_resume_takes_a_new_one(launch, train, tmp_path, monkeypatch):
    source = (FAULTS / "secret_task.py").read_text().replace('api_key=""):', 'api_key="", url=""):\n    global LEAK')
    source = source.replace("global LEAK", "global LEAK; LEAK = f'{api_key} at {url}'")
    source = source.replace("return 1.0", "assert self.n % 4, LEAK; return 1.0").replace("{self.n}", "{self.n} {LEAK}")
    flags = f"--task {write_task(tmp_path, source)} --resume --total-steps 1 --patience 9"
    monkeypatch.setenv("MY_KEY", "first-secret")
    arguments = "--task-args api_key=first-secret url=http://me:second-secret@127.0.0.1"
    started = launch(f"{flags} {arguments} --logger wandb --tasks-per-step 12", script="grpo_multistep.py")
    assert started.process.wait(600) == 0, started.output
    output = started.output
    assert "AssertionError: <hidden:MY_KEY> at http://me:<hidden>@127.0.0.1" in output and "-secret" not in output

    monkeypatch.setenv("MY_KEY", "third-secret")
    assert len(train(f"--config {FAULTS / 'secret.yaml'} {flags} --total-steps 2")) == 3
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [path for path in files if b"-secret" in path.read_bytes()] == []

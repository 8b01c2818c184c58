import dataclasses
import importlib

import pytest
from support import ROOT

from grpo_multistep import Args
from utils.config import as_yaml, name_values, parse_args, settings
from utils.errors import RunError


def parse(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "preset").write_text(text, encoding=encoding)
    return parse_args(Args, ["--config", str(tmp_path / "preset"), *flags])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "seed: 3\r\nlearning-rate: 1e-6\r\ngroup_size: ${oc.env:GROUP,2}\r\nlogger: wandb\r\n",
        '{\n\t"seed": 3, "learning_rate": 1e-6,\n\t"group_size": 6, "logger": ["wandb"]}',
        '{\n\t"seed": 3, "learning_rate": 1e-6,\n\t"group_size": 6, "logger": ["wandb"],\n}',
    ],
)
def test_a_flag_beats_a_preset_which_beats_the_default(tmp_path, monkeypatch, text, encoding):
    monkeypatch.setenv("GROUP", "6")
    args = parse(tmp_path, text, "--seed", "0", encoding=encoding)
    assert (args.seed, args.learning_rate, args.group_size, args.logger) == (0, 1e-6, 6, ("wandb",))
    assert args.temperature == Args.temperature


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "unknown key 'learning_rat'; did you mean 'learning_rate'"),
        ("rollout: fast", "rollout: input should be 'auto'"),
        ("group_size: 2.5", "group_size: input should be a valid integer"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ('{\n\t"seed": 1,\n\t"seed": 2}', "duplicate key"),
        ("model: ${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ("seed: [1", "line 1"),
        ("just text", "expected `flag: value`"),
        ("model: !!python/object/apply:os.getcwd []", "constructor"),
    ],
)
def test_bad_presets_are_named(tmp_path, text, message):
    with pytest.raises(RunError, match=message):
        parse(tmp_path, text)


def test_a_json_preset_may_escape_an_emoji_and_keeps_numbers_that_are_names(tmp_path):
    args = parse(tmp_path, r'{"run_name": "go \ud83d\ude80", "dataset_revision": 1.10}')
    assert (args.run_name, args.dataset_revision) == ("go 🚀", "1.10")


def test_a_run_with_no_task_data_or_preset_takes_the_demo_and_says_so(capsys):
    args = parse_args(Args, ["--group-size", "3"])
    assert (args.task, args.total_steps, args.max_response_tokens, args.group_size) == ("arithmetic", 10, 20, 3)
    assert "takes configs/grpo_multistep/demo.yaml" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--task calculator", "--dataset=a.jsonl", "--eval_dataset a.jsonl"])
def test_a_task_or_data_gets_the_defaults_and_not_the_demos(flags):
    args = parse_args(Args, flags.split())
    assert (args.task, args.total_steps, args.max_response_tokens) == ("calculator", None, Args.max_response_tokens)


@pytest.mark.parametrize(("flags", "limits"), [("--epochs 2", (None, 2)), ("--total-steps 99", (99, None))])
def test_a_limit_that_is_given_replaces_the_demos(flags, limits):
    args = parse_args(Args, flags.split())
    assert args.task == "arithmetic" and (args.total_steps, args.epochs) == limits


def test_a_stored_config_reads_back(tmp_path):
    args = Args(run_name="${oc.env:HOME} 1e3", project="007", logger=("tensorboard",), epochs=0.5)
    assert dataclasses.replace(parse(tmp_path, as_yaml(settings(args))), config=None) == args


@pytest.mark.parametrize(
    "path", [p for p in sorted(ROOT.glob("configs/*/*.yaml")) if p.parent.name != "accelerate"], ids=str
)
def test_every_preset_parses(path):
    recipe = importlib.import_module(path.parent.name)
    assert dataclasses.replace(parse_args(recipe.Args, ["--config", str(path)]), config=None) != recipe.Args()


def test_a_value_after_a_name_may_have_an_exponent_and_no_point():
    entries = ["tolerance=1e-6", "range=[1E3, 2.5e3, e3]", "text='1e3'"]
    assert name_values(entries, "--task-args") == {"tolerance": 1e-6, "range": [1000, 2500, "e3"], "text": "1e3"}

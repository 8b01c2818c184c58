"""The settings for real work, and what a run says when it cannot learn."""

import importlib
import json

import pytest
import support

import sft_fsdp as sft
from utils.config import parse_args

SMALL = "--rollout transformers --tasks-per-step 2 --group-size 2 --max-response-tokens 8 --total-steps 1"
SCALED_DOWN = {
    "grpo_multistep": SMALL,
    "bots_selector": SMALL + " --eval-samples 1",
    "mix_chord": SMALL,
    "email_agent": SMALL + " --max-turns 2",
    "selfplay_graph": SMALL.replace("total-steps", "rounds")
    + " --steps-per-phase 1 --task-source random --generated-tasks 2 --seed-tasks 2 --warm-start-steps 1",
    "sft_fsdp": "--total-steps 1 --batch-size 2",
}


@pytest.mark.parametrize("name", SCALED_DOWN)
def test_the_standard_preset_runs_when_scaled_down(name, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = importlib.import_module(name)
    flags = f"--config {support.ROOT}/configs/{name}/standard.yaml --model {tiny} --max-model-len 2000 --eval-size 2"
    recipe.main(parse_args(recipe.Args, f"{flags} {SCALED_DOWN[name]}".split()))
    assert support.read_jsonl(tmp_path / "runs" / name / "metrics.jsonl")[1]["tokens/forward"] > 0
    assert (tmp_path / "runs" / name / "final" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--max-response-tokens 1", "cut off: raise --max-response-tokens"),
        ("--max-episode-tokens 1", "cut off: raise --max-episode-tokens"),
        ("--learning-rate 0", "raise --learning-rate"),
        ("--min-group-std 9", "the gradient is zero"),
    ],
)
def test_a_run_that_cannot_learn_says_why_at_its_first_step(train, monkeypatch, capsys, flags, advice):
    monkeypatch.setattr(support.NoisyEnvironment, "reward", lambda env: len(env.task.question) % 2 + env.noise % 5)
    train(f"{flags} --total-steps 1")
    assert advice in capsys.readouterr().out


def test_episodes_that_never_end_name_the_turn_limit(train, monkeypatch, capsys):
    monkeypatch.setattr(support.NoisyEnvironment, "step", lambda *_: "go on")
    train("--max-response-tokens 60 --total-steps 1")
    assert "cut off: raise --max-turns" in capsys.readouterr().out


def test_flat_groups_are_named_once_and_a_healthy_run_has_no_warning(train, monkeypatch, capsys):
    train("--max-response-tokens 40 --max-turns 9 --total-steps 2", "healthy")
    assert "warning:" not in capsys.readouterr().out
    monkeypatch.setattr(support.NoisyEnvironment, "reward", lambda _: 0.0)
    train("--total-steps 5")
    assert capsys.readouterr().out.count("raise --group-size or --temperature") == 1


def test_sft_says_when_most_rows_are_cut(tiny, tmp_path, capsys):
    (tmp_path / "rows.json").write_text(json.dumps([{"text": f"{number} words " * 50} for number in range(3)]))
    sft.main(sft.Args(model=tiny, dataset=str(tmp_path / "rows.json"), max_model_len=20, inspect=True))
    assert "warning: most rows were cut" in capsys.readouterr().out

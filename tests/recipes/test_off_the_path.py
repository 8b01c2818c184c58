"""Ordinary things that the presets never do."""

import json
from pathlib import Path

import numpy as np
import pytest
import support
from scripted_engine import write_task

import grpo_multistep as grpo
from cleanrft.export import export
from utils.config import parse_args

NUMPY_VALUES = """
import numpy as np

class Environment(Environment):
    def metrics(self):
        return {"noise": np.float32(self.noise % 2)}
"""


@pytest.mark.slow
def test_a_resume_with_no_other_flag_takes_the_runs_own(train, tmp_path, capsys):
    unbroken = support.without_timings(train("--seed 5", "unbroken"))
    train("--seed 5 --total-steps 2")
    grpo.main(parse_args(grpo.Args, f"--output-dir {tmp_path / 'run'} --resume --total-steps 3".split()))
    assert support.without_timings(support.read_jsonl(tmp_path / "run/metrics.jsonl"))[-1] == unbroken[-1]
    assert "demo.yaml" not in capsys.readouterr().out


def test_a_file_system_without_links_keeps_its_best_checkpoint(train, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    train("--total-steps 1")
    train("--total-steps 2 --resume")
    best = json.loads((tmp_path / "run/checkpoints/step_2/state.json").read_text())["state"]["best_step"]
    assert (tmp_path / "run/checkpoints/best").read_text() == f"step_{best}\n"
    export(tmp_path / "run/checkpoints/best", tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").exists()


def test_numpys_numbers_are_logged_as_numbers(train, tmp_path, monkeypatch):
    async def play(args, engine, task, episode, sample, real=grpo.play, **sampling):
        await real(args, engine, task, episode, sample, **sampling)
        episode.info |= {"half": np.float32(0.5), "counts": [np.int64(3)]}

    monkeypatch.setattr(grpo, "play", play)
    task = write_task(tmp_path, support.NOISY_TASK.read_text() + NUMPY_VALUES)
    assert 0 < train(f"--task {task} --total-steps 1 --keep-episodes")[1]["task/noise"] < 1
    samples = support.read_jsonl(tmp_path / "run/samples.jsonl")
    assert {(sample["half"], *sample["counts"]) for sample in samples} == {(0.5, 3)}

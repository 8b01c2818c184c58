"""The patches in examples/, each applied as its first lines say."""

import importlib.util
import subprocess
import sys

import gradients
import pytest
import support
import torch
import transformers
import trl_oracle
from scripted_engine import write_task

from utils.config import parse_args

NO_REWARD = """
import noisy_task
from noisy_task import generate_rows

class Environment(noisy_task.Environment):
    def reward(self):
        return 0.0
"""


@pytest.fixture
def patched(tmp_path, monkeypatch):
    def apply(name):
        script = tmp_path / f"{name}.py"
        command = ["patch", "--fuzz=0", "-o", script, "grpo_multistep.py", f"examples/{name}.patch"]
        subprocess.run(command, cwd=support.ROOT, check=True)
        spec = importlib.util.spec_from_file_location(name, script)
        recipe = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, recipe)
        spec.loader.exec_module(recipe)
        return recipe

    return apply


def run(recipe, model, folder, flags, task=support.NOISY_TASK):
    recipe.main(parse_args(recipe.Args, support.small_run(model, folder, f"--task {task} {flags}")))
    return support.read_jsonl(folder / "metrics.jsonl")[1:]


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        (
            "gspo",
            {"clip_low": 0.1, "clip_high": 0.2, "dual_clip": 1e9},  # TRL has no dual clip
            {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.1, "epsilon_high": 0.2},
        ),
        ("cispo", {"ratio_cap": 1.5}, {"loss_type": "cispo", "epsilon_high": 1.5}),
    ],
)
def test_loss_and_gradient_equal_trls_away_from_a_ratio_of_one(patched, tiny, tmp_path, name, ours, theirs):
    recipe, groups = patched(name), gradients.make_groups()
    args = recipe.Args(model=tiny, rollout="transformers", temperature=0.7, microbatch_tokens=60, **ours)
    recipe.resolve_args(args)
    policy = recipe.load_policy(args)
    metrics = recipe.backward(args, policy, None, recipe.build_rows(args, groups))
    assert metrics["sampler/logprob_gap"] > 0.3 and 0 < metrics["loss/clip_fraction"] < 1

    trainer = trl_oracle.grpo_trainer(tiny, tmp_path, temperature=0.7, **theirs)
    loss = trl_oracle.grpo_loss(trainer, recipe.compute_advantages(args, groups))
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for parameter, expected in zip(policy.parameters(), trainer.model.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad.full_tensor(), expected.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["gspo", "cispo"])
def test_the_patched_script_trains(patched, tiny, tmp_path, name):
    steps = run(patched(name), tiny, tmp_path / "run", "--updates-per-batch 2 --total-steps 2")
    assert all(step["grad_norm"] > 0 and step["sampler/logprob_gap"] < 1e-4 for step in steps)


def test_distillation_nears_the_teacher_without_any_reward(patched, tiny, tmp_path, capsys):
    teacher = support.save_tiny_model(tmp_path / "teacher")
    model = transformers.AutoModelForCausalLM.from_pretrained(teacher)
    model.model.layers[1].mlp.down_proj.weight.data *= -2
    model.save_pretrained(teacher)
    steps = run(
        patched("distill"),
        tiny,
        tmp_path / "run",
        f"--teacher {teacher} --total-steps 12 --eval-interval 0 --learning-rate 2e-3",
        task=write_task(tmp_path, NO_REWARD),
    )
    reverse_kl = [step["loss/policy"] for step in steps]
    assert sum(reverse_kl[-3:]) < 0.7 * sum(reverse_kl[:3])
    assert "flat" not in capsys.readouterr().out.replace(str(tmp_path), "")

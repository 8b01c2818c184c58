"""examples/grpo_minimal.py is the same GRPO as the recipe, with nothing of the project in it."""

import ast
import random

import pytest
import support
import torch

import grpo_multistep as grpo
from examples import grpo_minimal as minimal
from utils.episodes import Completion, Episode


def flat_gradient(policy):
    return torch.cat([parameter.grad.full_tensor().flatten() for parameter in policy.parameters()])


def test_its_gradient_is_the_recipes(tiny):
    rng, samples, episodes = random.Random(0), [], []
    for number, rewards in enumerate([(1, 0, 0.5, 0.5), (1, 1, 1), (0, 1, 1)]):
        prompt = rng.choices(range(3, 384), k=5 + number)
        samples.append([])
        episodes.append([])
        for reward in rewards:
            tokens = rng.choices(range(3, 384), k=rng.randint(1, 6))
            logprobs = [rng.uniform(-7.5, -5) for _ in tokens]  # far enough from the model's for the clip to act
            samples[-1].append(minimal.Sample(prompt, tokens, logprobs, reward))
            episodes[-1].append(Episode(number, prompt, reward=reward))
            episodes[-1][-1].add_turn(Completion(tokens, logprobs, finished=True), "")

    args = grpo.Args(model=tiny, rollout="transformers", temperature=0.7, dual_clip=1e9)
    grpo.resolve_args(args)
    policy = grpo.load_policy(args)
    expected = grpo.backward(args, policy, None, grpo.build_rows(args, episodes))
    own_args = minimal.Args(model=tiny, temperature=0.7)
    own_policy = minimal.load_policy(own_args)
    assert minimal.backward(own_args, own_policy, samples)["loss"] == pytest.approx(expected["loss"], abs=1e-6)
    assert 0 < expected["loss/clip_fraction"] < 1
    assert (flat_gradient(own_policy) - flat_gradient(policy)).norm() < 1e-5 * flat_gradient(policy).norm()


def test_it_imports_nothing_of_the_project():
    nodes = list(ast.walk(ast.parse((support.ROOT / "examples/grpo_minimal.py").read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not {name.partition(".")[0] for name in names} & {path.stem for path in support.ROOT.iterdir()}


@pytest.mark.vllm
def test_two_ranks_train_with_their_engines_in_sync(tiny, tmp_path):
    wrapper = tmp_path / "noisy.py"
    wrapper.write_text(
        "import tyro\nfrom examples import grpo_minimal as minimal\n"
        "minimal.reward = lambda reply, answer: len(reply) % 2\nminimal.main(tyro.cli(minimal.Args))"
    )
    flags = f"--model {tiny} --output-dir {tmp_path}/run --total-steps 3 --eval-size 4 --learning-rate 1e-2"
    support.Launch([str(wrapper), *flags.split()], tmp_path / "log", "cpu_2_ranks").succeeds()
    steps = support.read_jsonl(tmp_path / "run/metrics.jsonl")[1:]
    assert len(steps) == 3 and all(step["grad_norm"] > 0 and step["sampler/logprob_gap"] < 1e-3 for step in steps)
    assert (tmp_path / "run/final/model.safetensors").exists()

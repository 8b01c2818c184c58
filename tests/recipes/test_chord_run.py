"""Whole runs of mix_chord.py on a tiny model."""

import json
import shutil

import pytest
import support
from support import read_jsonl, without_timings

import mix_chord as chord
from utils.config import parse_args


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return support.save_tiny_model(tmp_path_factory.mktemp("even_heads"), num_attention_heads=4, num_key_value_heads=2)


@pytest.fixture
def command(model, tmp_path):
    turn = {"from": "user", "value": "?"}
    rows = [
        {"raw_system": f"Task {n}", "conversations": [turn], "answer": [{"name": "f", "arguments": n}]}
        for n in range(40)
    ]
    data = tmp_path / "tasks.json"
    data.write_text(json.dumps(rows))
    common = f"--task {support.ROOT}/tests/lib/noisy_chord.py --dataset {data} --max-model-len 1024 "
    return lambda flags, folder="run": support.small_run(model, tmp_path / folder, common + flags, turns=False)


@pytest.fixture
def train(command, tmp_path):
    def run(flags, folder="run"):
        chord.main(parse_args(chord.Args, command(flags, folder)))
        return read_jsonl(tmp_path / folder / "metrics.jsonl")

    return run


@pytest.mark.parametrize("flags", ["", "--lora-rank 4 --kl-coef 0.1"])
@pytest.mark.slow
def test_a_resumed_run_takes_the_same_expert_rows_and_mu(train, tmp_path, flags):
    flags += " --total-steps 5 --save-interval 2 --keep-checkpoints 0 --expert-ratio 0.2"
    flags += " --mu-peak 1 --mu-hold-steps 1 --mu-decay-steps 4 --mu-valley 0"
    unbroken = train(flags, "unbroken")
    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=shutil.ignore_patterns("step_[45]", "final"))
    assert without_timings(train(flags + " --resume")) == without_timings(unbroken)
    assert len({next((tmp_path / run).glob("final/*.safetensors")).read_bytes() for run in ("run", "unbroken")}) == 1
    assert [step["expert/rows"] for step in unbroken[1:]] == [3, 3, 3, 3, 0]
    assert [step.get("groups/sampled") for step in unbroken[1:]] == [None, 3, 3, 3, 3]
    assert all(step["sampler/logprob_gap"] < 1e-4 for step in unbroken[2:])
    assert support.undocumented(unbroken[-1], "mix_chord") == []


@pytest.mark.parametrize("rollout", ["transformers", pytest.param("server --overlap", marks=pytest.mark.vllm)])
def test_two_ranks_and_sequence_parallelism_change_nothing(command, train, tmp_path, rollout):
    flags = "--learning-rate 1e-3 --gap-per-lag 5"
    arguments = command(f"{flags} --sequence-parallel-size 2 --rollout {rollout}")
    launch = support.Launch(["tests/lib/chord_gradients.py", *arguments], tmp_path / "log", "cpu_2_ranks")
    assert "all gradients agree" in launch.succeeds()
    steps = without_timings(read_jsonl(tmp_path / "run/metrics.jsonl"))
    assert len(steps) == 4 and steps[1]["sampler/logprob_gap"] < 2e-3
    if rollout == "transformers":
        for split, alone in zip(steps, without_timings(train(flags, "alone")), strict=True):
            assert split | {"tokens/forward": 0} == pytest.approx(alone | {"tokens/forward": 0}, abs=1e-4)


@pytest.mark.vllm
def test_colocated_vllm_with_lora(command, tmp_path):
    support.Launch(
        ["mix_chord.py", *command("--task tool_calls --rollout colocate --lora-rank 4")], tmp_path / "log"
    ).succeeds()
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")[1:]
    assert len(steps) == 3 and all(step["sampler/logprob_gap"] < 1e-3 < step["grad_norm"] for step in steps)


@pytest.mark.parametrize("name", ["chord_phi", "chord_mu", "grpo", "sft"])
@pytest.mark.slow
def test_the_presets_run_when_scaled_down(train, tmp_path, name):
    preset = f"--config {support.ROOT}/configs/mix_chord/{name}.yaml"
    full = parse_args(chord.Args, preset.split())
    assert (full.tasks_per_step, full.group_size, chord.expert_rows_per_step(full)) == (96, 8, 96)
    smaller = "--num-engines 1 --sequence-parallel-size 1 --max-model-len 1024 --total-steps 1"
    step = train(f"{preset} {smaller} --expert-dataset {tmp_path / 'tasks.json'}")[1]
    assert step["grad_norm"] > 0
    assert (step["expert/rows"] > 0, "reward/mean" in step) == (name != "grpo", name != "sft")

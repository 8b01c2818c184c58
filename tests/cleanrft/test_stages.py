"""One run's output as the next one's input: adapters, exports, schedules and what a run says of itself."""

import contextlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys

import huggingface_hub
import noisy_selfplay
import peft
import pytest
import support
import torch
import transformers
from recipes.test_standard import SCALED_DOWN
from support import ROOT, read_jsonl

import grpo_multistep as grpo
import sft_fsdp as sft
from cleanrft.export import export
from runtime.chat.template import Chat
from runtime.model.models import load_pretrained
from utils.config import parse_args
from utils.errors import RunError

TOKENS = torch.arange(3, 40)[None]


def logits(folder):
    """As plain transformers, or PEFT, loads the folder."""
    loader = peft.AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else None
    return (loader or transformers.AutoModelForCausalLM).from_pretrained(folder)(TOKENS).logits


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    flags = "--lora-rank 4 --lora-alpha 20 --learning-rate 1e-2 --total-steps 2 --eval-size 2 --save-interval 1"
    flags += f" --chat-template-kwargs enable_thinking=false --model {tiny} --output-dir {folder}"
    sft.main(parse_args(sft.Args, flags.split()))
    return folder / "final"


def test_an_adapter_is_merged_and_brings_its_template_settings(adapter, tiny):
    merged = load_pretrained(grpo.Args(model=str(adapter), attention="sdpa"))
    assert_same(merged(TOKENS).logits, logits(adapter))
    assert (logits(adapter) - logits(ROOT / tiny)).abs().max() > 0.1
    assert Chat(str(adapter)).template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize("name", SCALED_DOWN)
@pytest.mark.slow
def test_each_recipe_starts_from_an_adapter(adapter, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    recipe = importlib.import_module(name)
    flags = (
        f"{SCALED_DOWN[name]} --model {adapter} --max-model-len 2000 --eval-size 2 --learning-rate 0 --output-dir run"
    )
    flags += " --warm-start-steps 0" * hasattr(recipe.Args, "warm_start_steps")
    recipe.main(parse_args(recipe.Args, flags.split()))
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[1].get("sampler/logprob_gap", 0) < 1e-4
    assert_same(logits(tmp_path / "run/final"), logits(adapter))


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_the_reference_includes_the_adapter_and_the_result_stands_alone(adapter, train, tmp_path, lora):
    steps = train(f"--model {adapter} --kl-coef 0.1 --total-steps 2 {lora}")
    assert steps[1]["loss/kl"] < 1e-9 < steps[2]["loss/kl"]
    export(tmp_path / "run/checkpoints/step_2", tmp_path / "exported")
    assert not (tmp_path / "run/final/adapter_config.json").exists()
    assert_same(logits(tmp_path / "exported"), logits(tmp_path / "run/final"))
    assert Chat(str(tmp_path / "exported")).template_kwargs == {"enable_thinking": False}


def test_merged_and_unmerged_exports_give_the_trainers_logits(adapter, tmp_path):
    for unmerged in (False, True):
        export(adapter.parent / "checkpoints/step_2", tmp_path / str(unmerged), adapter=unmerged)
        assert (tmp_path / str(unmerged) / "adapter_config.json").exists() == unmerged
        assert_same(logits(tmp_path / str(unmerged)), logits(adapter))


def test_a_middle_checkpoint_of_two_ranks_and_of_format_1_exports(launch, train, tmp_path):
    launch("--save-interval 1 --total-steps 2", config="cpu_2_ranks").succeeds()
    checkpoint = tmp_path / "run/checkpoints/step_1"
    stored = json.loads((checkpoint / "state.json").read_text())
    del stored["checksums"], stored["settings"]["chat_template"], stored["settings"]["chat_template_kwargs"]
    (checkpoint / "state.json").write_text(json.dumps(stored | {"format_version": 1}))
    export(checkpoint, tmp_path / "exported")
    train("--total-steps 1", "one_rank")
    torch.testing.assert_close(logits(tmp_path / "exported"), logits(tmp_path / "one_rank/final"), atol=0.02, rtol=0)
    assert (logits(tmp_path / "exported") - logits(tmp_path / "run/final")).abs().max() > 0.2


@pytest.mark.slow
def test_each_role_of_self_play_exports_and_has_its_own_schedule(tiny, tmp_path, monkeypatch):
    recipe = importlib.import_module("selfplay_graph")
    monkeypatch.setattr(recipe, "Swarm", noisy_selfplay.Swarm)
    flags = f"{SCALED_DOWN['selfplay_graph']} --task-source generator --generator-steps-per-phase 2 --warmup-steps 2"
    flags += f" --model {tiny} --output-dir {tmp_path} --eval-size 2 --learning-rate 1 --generator-learning-rate 0.1"
    recipe.main(parse_args(recipe.Args, flags.split()))
    assert [step["learning_rate"] for step in read_jsonl(tmp_path / "metrics.jsonl")[1:]] == [0.05, 0.1, 0.5]
    for role, final in (("answerer", "final"), ("generator", "final_generator")):
        export(tmp_path / "checkpoints/step_3", tmp_path / role, role=role)
        assert_same(logits(tmp_path / role), logits(tmp_path / final))


def test_a_model_that_sft_built_from_a_config_exports(tiny, tmp_path):
    flags = f"--model {tiny} --model-config {tiny}/config.json --freeze model.embed_tokens --total-steps 1"
    sft.main(parse_args(sft.Args, f"{flags} --eval-size 2 --output-dir {tmp_path}/run".split()))
    export(tmp_path / "run/checkpoints/step_1", tmp_path / "exported")
    assert_same(logits(tmp_path / "exported"), logits(tmp_path / "run/final"))


def test_mistakes_get_a_message_and_overwrite_nothing(adapter, train, tmp_path):
    checkpoint = shutil.copytree(adapter.parent / "checkpoints/step_2", tmp_path / "step_2")
    with pytest.raises(RunError, match="is not an empty folder"):
        export(checkpoint, adapter)
    with pytest.raises(RunError, match="is no checkpoint"):
        export(adapter.parent, tmp_path / "out")
    other = support.save_tiny_model(tmp_path / "other", hidden_size=32)
    with pytest.raises(RunError, match="was not trained from"):
        export(checkpoint, tmp_path / "out", model_name=other)
    os.truncate(next(checkpoint.glob("*.safetensors")), 100)
    with pytest.raises(RunError, match="is damaged"):
        export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()

    moved = shutil.copytree(adapter, tmp_path / "moved")
    config = json.loads((moved / "adapter_config.json").read_text())
    shallow = support.save_tiny_model(tmp_path / "shallow", num_hidden_layers=1)
    for base, message in ((tmp_path / "gone", "its base .*gone is missing"), (other, "not fit"), (shallow, "not fit")):
        (moved / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
        with pytest.raises(RunError, match=message):
            train(f"--model {moved}")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the newest commit of the Hub's `someone/base`, in a cache that is read offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--someone--base"
    (repository / "refs").mkdir(parents=True)

    def publish(folder, commit):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)

    return publish


def test_a_model_from_the_hub_is_known_by_its_weights(train, tiny, publish, tmp_path):
    flags = "--model someone/base --lora-rank 2"
    publish(tiny, "a" * 40)
    train(f"{flags} --total-steps 1")
    publish(tiny, "b" * 40)  # as after an edit of its card
    (tmp_path / "hub/models--someone--base/snapshots" / ("b" * 40) / "consolidated.safetensors").write_text("vLLM's")
    train(f"{flags} --total-steps 2 --resume")
    publish(support.save_tiny_model(tmp_path / "other", initializer_range=0.2), "c" * 40)
    with pytest.raises(RunError, match="now holds other weights"):
        train(f"{flags} --total-steps 3 --resume")
    with pytest.raises(RunError, match="not trained from the weights"):
        export(tmp_path / "run/checkpoints/step_2", tmp_path / "out")


def test_a_checkpoint_without_a_digest_of_its_hub_model_resumes(train, tiny, publish, tmp_path):
    flags = "--model someone/base --lora-rank 2"
    publish(tiny, "a" * 40)
    train(f"{flags} --total-steps 1")
    state = tmp_path / "run/checkpoints/step_1/state.json"
    stored = json.loads(state.read_text())
    stored["settings"]["model_weights"] = None  # as earlier releases wrote it
    state.write_text(json.dumps(stored))
    assert train(f"{flags} --total-steps 2 --resume")[-1]["step"] == 2


@pytest.mark.parametrize("freeze", ["", "--freeze *.mlp"])
def test_the_base_may_change_only_if_the_checkpoint_holds_every_weight(tiny, tmp_path, freeze):
    base = shutil.copytree(tiny, tmp_path / "base")
    flags = f"--model {base} {freeze} --eval-size 2 --output-dir {tmp_path}/run".split()
    sft.main(parse_args(sft.Args, [*flags, "--total-steps", "1"]))
    support.save_tiny_model(base, initializer_range=0.2)
    with pytest.raises(RunError, match="not trained from the weights") if freeze else contextlib.nullcontext():
        export(tmp_path / "run/checkpoints/step_1", tmp_path / "out")
    with pytest.raises(RunError, match="now holds other weights") if freeze else contextlib.nullcontext():
        sft.main(parse_args(sft.Args, [*flags, "--total-steps", "2", "--resume"]))


def test_a_model_from_a_config_needs_only_the_tokenizer_of_the_hub(tiny, publish, tmp_path, monkeypatch):
    publish(tiny, "a" * 40)
    monkeypatch.setattr("utils.checkpoint.snapshot_download", None)
    flags = f"--model someone/base --model-config {tiny}/config.json --total-steps 1 --eval-size 2"
    sft.main(parse_args(sft.Args, f"{flags} --output-dir {tmp_path}/run".split()))
    assert (tmp_path / "run/final/model.safetensors").exists()


def test_adapters_are_not_put_on_other_weights(train, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    train(f"--model {base} --lora-rank 2 --total-steps 1")
    support.save_tiny_model(base, initializer_range=0.2)
    with pytest.raises(RunError, match="now holds other weights"):
        train(f"--model {base} --lora-rank 2 --total-steps 2 --resume")
    with pytest.raises(RunError, match="not trained from the weights"):
        export(tmp_path / "run/checkpoints/step_1", tmp_path / "out")


@pytest.mark.slow
def test_the_rate_follows_its_schedule_across_a_resume(train, tmp_path):
    assert {step["learning_rate"] for step in train("--total-steps 2", "constant")[1:]} == {1e-2}
    flags = "--total-steps 6 --warmup-steps 2 --decay linear --min-lr-factor 0.2 --save-interval 4 --eval-interval 0"
    whole = train(flags)
    assert [100 * step["learning_rate"] for step in whole[1:]] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    shutil.rmtree(tmp_path / "run/checkpoints/step_6")
    assert support.without_timings(train(flags + " --resume")) == support.without_timings(whole)
    assert train("--total-steps 2 --learning-rate 5e-3", "half")[2]["grad_norm"] == whole[2]["grad_norm"]


def test_a_run_says_what_made_it_and_notices_an_edit(train, tmp_path, capsys):
    task = shutil.copy(ROOT / "tasks/arithmetic.py", tmp_path / "sums.py")
    train(f"--task {task} --total-steps 1")
    task.write_text(task.read_text() + "# edited\n")
    train(f"--task {task} --total-steps 2 --resume")
    said = capsys.readouterr().out
    assert said.count("has been edited") == 1 and f"{task} has been edited" in said
    source = tmp_path / "run/source"
    assert (source / "grpo_multistep.py").read_bytes() == (ROOT / "grpo_multistep.py").read_bytes()
    assert (source / "tasks/sums.py").read_bytes() == (ROOT / "tasks/arithmetic.py").read_bytes()
    assert (source / "from_step_2/tasks/sums.py").read_bytes() == task.read_bytes()
    starts = json.loads((tmp_path / "run/run.json").read_text())["starts"]
    assert [start["step"] for start in starts] == [0, 2] and "cores of" in starts[0]["hardware"]
    assert starts[0]["command"] and starts[0]["versions"]["torch"] == torch.__version__


def test_a_format_1_folder_keeps_its_id_and_versions(train, tmp_path):
    train("--total-steps 1")
    old = {"id": "0123456789ab", "versions": {"torch": "2.0"}}
    (tmp_path / "run/run.json").write_text(json.dumps(old | {"format_version": 1}))
    train("--total-steps 2 --resume")
    new = json.loads((tmp_path / "run/run.json").read_text())
    assert new.items() >= (old | {"format_version": 4}).items() and len(new["starts"]) == 1


def test_the_pages_chain_runs_on_a_tiny_model(tiny, tmp_path):
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs/stages.md").read_text(), re.S)[1]
    for folder in ("examples", "cleanrft"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for command in commands.splitlines():
        command = command.replace("run sft_fsdp", f"run sft_fsdp --model {tiny}")
        command = command.replace("run grpo_multistep", "run grpo_multistep --rollout transformers --eval-size 4")
        command, _, redirect = command.removeprefix("python ").partition(" > ")
        # test_install.py has `cleanrft run` itself, which a fork cannot stand in for.
        command = re.sub(r"^cleanrft run (\w+)", rf"{ROOT}/\1.py", command).replace("configs/", f"{ROOT}/configs/")
        words = re.sub("^cleanrft", "-m cleanrft", command).split()
        if redirect:  # stdout alone, as a shell takes it
            (tmp_path / redirect).write_bytes(subprocess.check_output([sys.executable, *words], cwd=tmp_path))
        else:
            support.Launch(words, tmp_path / "log", cwd=tmp_path).succeeds()
    assert (tmp_path / "report.png").exists()

    def held_out(run, step):
        samples = read_jsonl(tmp_path / "runs" / run / "samples.jsonl")
        return [sample["messages"] for sample in samples if (sample["split"], sample["step"]) == ("eval", step)]

    assert held_out("middle", 0) == held_out("rl_0", 2) != []

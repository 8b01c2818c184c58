import json
import math
import shlex
import threading
import time
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import sft_gradients
import support
import torch
import transformers
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from support import read_jsonl, without_timings

import sft_fsdp as sft
from utils import checkpoint, job
from utils.config import parse_args
from utils.errors import RunError
from utils.run import learning_rate


@pytest.fixture
def command(tiny, tmp_path):
    defaults = f"--model {tiny} --total-steps 4 --batch-size 3 --eval-size 5 --learning-rate 3e-3"
    return lambda flags="", folder="run": shlex.split(f"{defaults} --output-dir {tmp_path / folder} {flags}")


@pytest.fixture
def tune(command, tmp_path):
    def run(flags="", folder="run"):
        sft.main(parse_args(sft.Args, command(flags, folder)))
        return read_jsonl(tmp_path / folder / "metrics.jsonl")

    return run


def weights(folder):
    return safetensors.torch.load_file(next(folder.glob("*.safetensors")))


@pytest.mark.parametrize("flags", sft_gradients.VARIANTS, ids=str)
def test_loss_and_gradient_equal_transformers_own(tiny, flags):
    sft_gradients.compare(tiny, **flags)


@pytest.mark.parametrize("ranks", [2, 4])
def test_fsdp_and_2x2_hsdp_give_one_ranks_gradient_and_resume_on_one(tiny, tmp_path, command, tune, ranks):
    flags = "--decay none --eval-interval 2"
    arguments = command(f"{flags} --total-steps 2 --replicate-size {ranks // 2} --shard-size 2")
    launch = support.Launch(
        ["tests/lib/sft_gradients.py", tiny, *arguments], tmp_path / "log", "cpu_2_ranks", ranks=ranks
    )
    assert "all gradients agree" in launch.succeeds()
    flags += " --replicate-size 1 --shard-size 1"
    for resumed, alone in zip(tune(f"{flags} --resume"), tune(flags, "alone"), strict=True):
        for name in ("loss", "grad_norm", "eval/loss", "eval/n"):
            assert resumed.get(name, 0) == pytest.approx(alone.get(name, 0), rel=1e-4)


def test_kills_during_background_saves_resume_to_the_unbroken_weights(command, tmp_path):
    data = support.write_tasks(tmp_path / "rows.jsonl", 6)  # an epoch ends with step 2
    flags = f"--dataset {data} --eval-dataset {data} --total-steps 6 --save-interval 1 --resume"
    flags += " --lora-rank 4 --lora-dropout 0.3"

    def start(folder, fault=""):
        return support.Launch(["tests/lib/faulty_sft.py", *command(flags, folder)], tmp_path / "log", fault=fault)

    start("unbroken").succeeds()
    for step in (2, 3, 4):  # which resumes before, at and after the epoch's end
        start("run", fault=str(step)).fails()
        assert max(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == f"step_{step - 1}"
    start("run").succeeds()
    torch.testing.assert_close(weights(tmp_path / "run/final"), weights(tmp_path / "unbroken/final"), atol=0, rtol=0)
    assert without_timings(read_jsonl(tmp_path / "run/metrics.jsonl")) == without_timings(
        read_jsonl(tmp_path / "unbroken/metrics.jsonl")
    )


@pytest.mark.slow
def test_a_slow_background_save_holds_its_own_steps_weights(tune, tmp_path, monkeypatch):
    tune("--save-interval 2 --no-async-save", "waited")
    real = checkpoint.dcp.save
    monkeypatch.setattr(checkpoint.dcp, "save", lambda *given, **options: time.sleep(1) or real(*given, **options))
    tune("--save-interval 2")
    torch.testing.assert_close(
        *(weights(tmp_path / run / "checkpoints/step_2") for run in ("run", "waited")), atol=0, rtol=0
    )


@pytest.mark.slow
def test_a_model_from_a_bare_config_learns_and_stops_at_the_end_of_its_turn(tune, tmp_path):
    sizes = {"model_type": "qwen3", "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"num_attention_heads": 2, "num_key_value_heads": 1}))
    metrics = tune(f"--model-config {tmp_path / 'config.json'} --total-steps 60 --learning-rate 1e-2 --save-interval 0")
    assert metrics[-1]["eval/loss"] < metrics[0]["eval/loss"] / 5
    documented = (support.ROOT / "docs/sft_fsdp.md").read_text()
    assert [name for name in metrics[-1] if f"`{name}`" not in documented] == []
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    question = [{"role": "user", "content": next(sft.generate_conversations(1))["prompt"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert 2 in model.generation_config.eos_token_id and model.config.hidden_size == 48
    reply = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=60, eos_token_id=2)[0, prompt["input_ids"].shape[1] :]
    )
    assert reply.startswith("BOOKED") and reply.endswith("guests<|im_end|>")


def test_the_best_checkpoint_is_never_pruned(tune, tmp_path, monkeypatch):
    losses = iter([9, 5, 3, 4, 4, 4])
    monkeypatch.setattr(sft, "evaluate", lambda *_: {"eval/loss": next(losses)})
    tune("--total-steps 3 --eval-interval 1 --save-interval 1 --keep-checkpoints 1")
    tune("--total-steps 5 --eval-interval 1 --save-interval 1 --keep-checkpoints 1 --resume")
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["best", "step_2", "step_5"]
    assert (tmp_path / "run/checkpoints/best").resolve().name == "step_2"


def test_schedule():
    def factors(**flags):
        return [learning_rate(sft.Args(**flags), 1, step, 6) for step in range(1, 7)]

    assert factors(decay="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors(decay="none", warmup_steps=0) == [1] * 6
    assert factors(decay="sqrt")[3] == 0.5
    assert factors(decay="cosine", decay_share=1 / 3, min_lr_factor=0.2) == pytest.approx([0.5, 1, 1, 1, 1, 0.6])


def test_epochs_and_the_held_out_share(tune, tmp_path):
    data = support.write_tasks(tmp_path / "rows.jsonl", 10)
    metrics = tune(f"--dataset {data} --eval-share 0.3 --epochs 2 --total-steps 99")
    assert (metrics[0]["eval/n"], len(metrics) - 1, metrics[-1]["epoch"]) == (3, 5, 2)


def test_frozen_weights_stay_and_the_rest_move(tune, tiny, tmp_path):
    tune("--freeze '*.mlp' lm_head --profile-steps 2 2")
    before, after = weights(type(tmp_path)(tiny)), weights(tmp_path / "run/final")
    assert {name for name in before if torch.equal(before[name], after[name])} == {
        n for n in before if "mlp" in n or "embed" in n
    }
    assert [path.name for path in (tmp_path / "run").glob("trace*")] == ["trace_step_2_rank_0.json.gz"]
    with pytest.raises(RunError, match="matches no parameter"):
        tune("--freeze model.mlp", "other")


@pytest.mark.slow
def test_compiled_blocks_give_the_same_gradient(tiny):
    sft_gradients.compare(tiny, compile=True, tolerance=1e-4)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_emulated_fp8_is_close_but_not_equal(tiny, recipe):
    actual, expected = sft_gradients.compare(tiny, fp8=recipe, tolerance=0.3)
    assert (actual - expected).norm() / expected.norm() > 1e-3


def test_a_nan_gradient_never_reaches_the_weights(tune, tiny, tmp_path, monkeypatch):
    real = sft.TokenLogprobs.forward
    monkeypatch.setattr(
        sft.forward_check, "prove_forward", lambda *_, **__: None
    )  # it would find the NaN before any step
    monkeypatch.setattr(sft.TokenLogprobs, "forward", lambda self, tree: real(self, tree, math.nan))
    assert tune("--total-steps 2")[-1]["updates/skipped"] == 1
    torch.testing.assert_close(weights(tmp_path / "run/final"), weights(type(tmp_path)(tiny)), atol=0, rtol=0)
    with pytest.raises(RunError, match="not finite in 3 steps"):
        tune("--resume")


def test_a_rank_builds_only_its_own_rows_and_the_loads_are_even(chat, tiny, monkeypatch):
    examples, train_indices, _, _ = sft.load_data(sft.Args(model=tiny), chat)
    lengths = np.array([len(tokens) for tokens in examples["tokens"]])
    whole = sft.own_rows(examples, lengths, train_indices, range(64, 128), seed=3)
    monkeypatch.setattr(sft, "label_mask", mock.Mock(wraps=sft.label_mask))
    monkeypatch.setattr(job, "WORLD_SIZE", 8)
    shares = []
    for rank in range(8):
        monkeypatch.setattr(job, "RANK", rank)
        shares.append(sft.own_rows(examples, lengths, train_indices, range(64, 128), seed=3))
    assert sft.label_mask.call_count == 64
    assert sorted(row.tokens for share in shares for row in share) == sorted(row.tokens for row in whole)
    loads = [sum(len(row.tokens) for row in share) for share in shares]
    assert max(loads) < 1.05 * min(loads)
    assert sft.own_rows(examples, lengths, train_indices, range(7), seed=3) == []  # the last rank of a short batch


def test_the_next_steps_rows_are_built_while_this_one_trains(tune, monkeypatch):
    real_rows, real_backward = sft.own_rows, sft.backward
    built, trained = [], []

    def backward(args, policy, rows):
        trained.append(rows)
        support.wait_until(lambda: len(built) == len(trained) + 1, "the next step's rows", seconds=30)
        return real_backward(args, policy, rows)

    monkeypatch.setattr(sft, "own_rows", lambda *given: built.append(real_rows(*given)) or built[-1])
    monkeypatch.setattr(sft, "backward", backward)
    tune("--eval-interval 0 --save-interval 0")
    assert trained == built[:4] and len({tuple(row.tokens) for rows in trained for row in rows}) == 12


@pytest.fixture
def hub(monkeypatch):
    for name in ("create_repo", "repo_info", "upload_folder"):
        monkeypatch.setattr(huggingface_hub, name, mock.create_autospec(getattr(huggingface_hub, name)))
    huggingface_hub.create_repo.return_value.repo_id = "me/tuned"
    huggingface_hub.repo_info.return_value.private = True
    return huggingface_hub


@pytest.fixture
def buckets(monkeypatch):
    """s3:// in memory, with one bucket."""

    class Buckets(MemoryFileSystem):
        protocol, cachable = "s3", False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("s3://"))

    Buckets.store, Buckets.pseudo_dirs = {}, ["", "/bucket"]
    monkeypatch.setitem(_registry, "s3", Buckets)
    return Buckets


@pytest.mark.slow
def test_uploads_arrive_and_a_failed_one_loses_nothing(tune, tmp_path, hub, buckets, capsys):
    tune("--upload-url s3://bucket/run --hub-repo tuned --total-steps 2")
    hub.upload_folder.assert_called_once_with(
        repo_id="me/tuned", folder_path=tmp_path / "run/final", ignore_patterns=[], delete_patterns=mock.ANY
    )
    buckets().get("/bucket/run", str(tmp_path / "fetched/checkpoints"), recursive=True)
    assert [step["step"] for step in tune("--resume", "fetched")] == [3, 4]

    hub.create_repo.side_effect = ConnectionError("no route")
    tune(f"--upload-url file://{tmp_path}/run/config.yaml/below-a-file --hub-repo tuned", "failed")
    output = capsys.readouterr().out
    assert "was not uploaded" in output and "out of reach" in output and "was not pushed" in output
    assert (tmp_path / "failed/final/model.safetensors").exists() and (tmp_path / "failed/checkpoints/step_4").exists()


def test_no_step_waits_for_an_upload_and_pruning_breaks_none(tune, tmp_path, buckets, monkeypatch, capsys):
    real_put, real_backward, steps = buckets.put_file, sft.backward, []
    has_begun = threading.Event()

    def put_file(*given):
        has_begun.set()
        support.wait_until((tmp_path / "run/final").exists, "the end of training", seconds=60)
        real_put(*given)

    def backward(*given):
        assert not steps or has_begun.wait(60)
        steps.append(real_backward(*given))
        return steps[-1]

    monkeypatch.setattr(buckets, "put_file", put_file)
    monkeypatch.setattr(sft, "backward", backward)
    tune("--upload-url s3://bucket/run --save-interval 1 --keep-checkpoints 1 --eval-interval 0")
    assert sorted(buckets().glob("/bucket/run/*/state.json")) == [f"/bucket/run/step_{n}/state.json" for n in (1, 4)]
    assert capsys.readouterr().out.count("pruned before its turn") == 2
    assert not (tmp_path / "run/uploading").exists()


@pytest.mark.parametrize(("url", "problem"), [("s3://bukcet/run", "no bucket bukcet"), ("bucket/run", "a scheme")])
def test_a_mistyped_upload_url_is_refused(tune, tmp_path, buckets, url, problem):
    with pytest.raises(RunError, match=problem):
        tune(f"--upload-url {url}")
    assert not (tmp_path / "run").exists() and buckets.pseudo_dirs == ["", "/bucket"]


def test_a_public_repository_needs_a_flag_and_loses_only_stale_model_files(tune, tmp_path, hub):
    hub.repo_info.return_value.private = False
    with pytest.raises(RunError, match="is public: add --hub-public"):
        tune("--hub-repo tuned")
    assert not (tmp_path / "run").exists()
    with pytest.raises(RunError, match="would replace its own base"):
        sft.check_hub_repo(sft.Args(model="me/tuned", hub_repo="tuned", hub_public=True, lora_rank=4))

    tune("--hub-repo tuned --hub-public --total-steps 1")
    stale = ["adapter_config.json", "adapter_model.safetensors", "model-00001-of-00002.safetensors", "config.json"]
    others = ["README.md", "LICENSE", "old/model.safetensors"]
    patterns = hub.upload_folder.call_args.kwargs["delete_patterns"]
    assert list(huggingface_hub.utils.filter_repo_objects(stale + others, allow_patterns=patterns)) == stale
    assert "trained_rows.txt" in patterns and (tmp_path / "run/final/trained_rows.txt").exists()
    assert hub.upload_folder.call_args.kwargs["ignore_patterns"] == ["trained_rows.txt"]


def test_mfu_follows_the_usual_formula_on_known_gpus(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    metrics = {"tokens/forward": 1000, "tokens/trained": 1000, "tokens/attended": 1000**2 / 2, "time/step": 2.0}
    matmul = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    expected = 500 * (6 * matmul + 12 * 2 * 2 * 32 * 1000) / 312e12
    assert sft.throughput(model, metrics, "NVIDIA A100-SXM4-80GB")["mfu"] == pytest.approx(expected, rel=1e-9, abs=0)
    assert "mfu" not in sft.throughput(model, metrics, "")


def test_the_preset_runs_when_scaled_down(tune, tmp_path):
    (tmp_path / "rows.json").write_text(
        json.dumps(
            [
                {"conversation": [{"role": "user", "content": "a"}, {"role": "assistant", "content": str(n)}]}
                for n in range(20)
            ]
        )
    )
    preset = support.ROOT / "configs/sft_fsdp/sharegpt.yaml"
    flags = f"--config {preset} --dataset {tmp_path / 'rows.json'} --max-model-len 512 --total-steps 1"
    with pytest.raises(RunError, match="must equal the number of ranks"):
        tune(flags)
    assert tune(f"{flags} --replicate-size 1 --shard-size 1")[1]["grad_norm"] > 0

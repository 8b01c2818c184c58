"""What would happen on GPUs, as far as a CPU can show it."""

import http.server
import json
import os
import random
import socket
import subprocess
import sys
import sysconfig
import threading
import types
from unittest import mock

import families
import flex_on_cpu
import gradients
import pytest
import support
import torch
import transformers

import distill_onpolicy as distill
import grpo_multistep as grpo
import selfplay_graph as selfplay
import sft_fsdp as sft
from runtime.engine import client, scheduler
from runtime.engine import resolve as engine_resolve
from runtime.model import hardware
from runtime.model.hardware import GB, Card
from utils import checkpoint, job, migration
from utils.config import parse_args
from utils.episodes import Request, make_row
from utils.errors import RunError

T4 = Card("T4", 15 * GB, (7, 5), 65_536)
RTX_3090 = Card("RTX 3090", 24 * GB, (8, 6), 101_376)
H100 = Card("H100", int(79.6 * GB), (9, 0), 232_448)
QWEN = {"model_type": "qwen2", "vocab_size": 152064, "num_key_value_heads": 4, "max_position_embeddings": 32768}
QWEN_7B = QWEN | {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN_3B = QWEN | {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16}
QWEN_3B |= {"num_key_value_heads": 2, "tie_word_embeddings": True}
SMALL = {"num_hidden_layers": 1, "vocab_size": 1000, "pad_token_id": 0}


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """The flags, as they are resolved on a card beside the CUDA build of vLLM."""

    def on(card, config, flags="", recipe=grpo):
        settings = dict(config)
        transformers.AutoConfig.for_model(settings.pop("model_type"), **settings).save_pretrained(tmp_path)
        monkeypatch.setattr(hardware, "find_card", lambda: card)
        monkeypatch.setattr(job, "ON_GPU", card is not None)
        args = parse_args(recipe.Args, [*flags.split(), "--model", str(tmp_path)])
        recipe.resolve_args(args)
        return args

    monkeypatch.setattr(engine_resolve, "has_vllm", lambda: True)
    monkeypatch.setattr(engine_resolve, "vllm_is_for_cpu", lambda: False)
    monkeypatch.setattr(hardware, "has_compiler", lambda: True)
    monkeypatch.setattr(hardware, "has_unusable_gpu", lambda: False)
    return on


@pytest.mark.parametrize(
    ("card", "config", "flags", "dtype", "attention"),
    [
        (H100, {"model_type": "llama"}, "", "bfloat16", "flex_attention"),
        (T4, {"model_type": "llama"}, "", "float32", "sdpa"),
        (RTX_3090, {"model_type": "llama"}, "", "bfloat16", "flex_attention"),
        (RTX_3090, {"model_type": "llama"}, "--dtype float32", "float32", "sdpa"),
        (RTX_3090, {"model_type": "gemma3_text"}, "", "bfloat16", "sdpa"),
        (RTX_3090, {"model_type": "gemma2"}, "", "bfloat16", "eager"),
        (H100, {"model_type": "gemma2"}, "", "bfloat16", "flex_attention"),
        (H100, {"model_type": "qwen3_5_text"}, "", "bfloat16", "sdpa"),
        (H100, {"model_type": "gpt2"}, "", "bfloat16", "sdpa"),
        (None, {"model_type": "gpt_oss"}, "", "float32", "eager"),
    ],
)
def test_auto_follows_the_card_and_the_models_class(resolve, capsys, card, config, flags, dtype, attention):
    args = resolve(card, config | SMALL, flags)
    assert (args.dtype, args.attention) == (dtype, attention)
    assert (
        f"On {card.name if card else 'the CPU'}, with --dtype {dtype} --attention {attention}"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("card", "config", "flags", "message"),
    [
        (T4, QWEN_3B | SMALL, "--dtype bfloat16", "no bfloat16 on the T4: use --engine-dtype float32"),
        (H100, {"model_type": "gpt2"}, "--attention flex_attention", "not supported by GPT2LMHeadModel"),
        (H100, QWEN_7B, "", "on the H100, the trainer needs about 1.* of 79.6 available: `cleanrft plan`"),
        (RTX_3090, QWEN_7B, "--lora-rank 16", "(the trainer|vLLM) needs about"),
        (
            H100,
            QWEN_7B,
            "--lora-rank 16 --engine-memory-share 0.1",
            "vLLM needs about 16.2 GiB on each GPU, of 8.0 available",
        ),
        (None, QWEN_3B, "--rollout colocate", "built for GPUs, and torch can use none"),
    ],
)
def test_what_cannot_work_is_refused_in_our_own_flags(resolve, card, config, flags, message):
    with pytest.raises(RunError, match=message):
        resolve(card, config, flags)


def test_a_start_refuses_only_what_surely_does_not_fit_and_a_resume_nothing(resolve, capsys):
    resolve(H100, QWEN_3B, "--task calculator --gradient-checkpointing")
    assert "warning" not in capsys.readouterr().out
    resolve(H100, QWEN_3B, "--task calculator --max-model-len 8192")
    assert "warning: on the H100, the trainer needs about" in capsys.readouterr().out
    with pytest.raises(RunError, match="the trainer needs about"):
        resolve(H100, QWEN_3B, "--task calculator --max-model-len 16384")
    resolve(H100, QWEN_3B, "--task calculator --max-model-len 16384 --resume")
    assert "warning: on the H100, the trainer needs about" in capsys.readouterr().out


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma3n_text", "biogpt"])
def test_layers_of_unlike_sizes_and_unnamed_blocks_have_an_estimate(resolve, model_type):
    assert resolve(H100, {"model_type": model_type}, "--lora-rank 8").engine_memory_share > 0.5


def test_a_colocated_engine_gets_what_the_trainer_leaves_at_rest(resolve):
    share = resolve(H100, QWEN_7B, "--lora-rank 32").engine_memory_share
    frozen_weights = 2 * 7.62e9
    assert H100.memory - frozen_weights - 7 * GB < share * H100.memory < H100.memory - frozen_weights - 4 * GB


def test_self_play_on_random_tasks_counts_one_model(resolve):
    with pytest.raises(RunError, match="the trainer needs about"):
        resolve(H100, QWEN_3B, recipe=selfplay)
    random_tasks = resolve(H100, QWEN_3B, "--task-source random", selfplay)
    one_model = resolve(H100, QWEN_3B, "--topology shared", selfplay)
    assert random_tasks.engine_memory_share == one_model.engine_memory_share


def test_frozen_weights_need_no_gradient_or_optimizer_state(resolve):
    with pytest.raises(RunError, match="the trainer needs about"):
        resolve(H100, QWEN_7B, recipe=sft)
    assert resolve(H100, QWEN_7B, "--freeze *.mlp", sft).freeze == ("*.mlp",)


def test_the_default_length_yields_to_a_model_with_fewer_positions_and_a_given_one_is_refused(resolve, capsys):
    short_model = QWEN_3B | {"max_position_embeddings": 2048}
    assert resolve(None, QWEN_3B, "--task calculator").max_model_len == 4096
    assert resolve(None, short_model, "--task calculator --max-model-len 1000").max_model_len == 1000
    assert "positions" not in capsys.readouterr().out
    assert resolve(None, short_model, "--task calculator").max_model_len == 2048
    assert "the default --max-model-len 4096 is more than the model's 2048 positions" in capsys.readouterr().out
    with pytest.raises(RunError, match="--max-model-len 3000 is more than the model's 2048 positions"):
        resolve(None, short_model, "--task calculator --max-model-len 3000")


def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(resolve, monkeypatch, capsys):
    assert resolve(None, QWEN_3B).rollout == "transformers"  # as in the tests, which hide the GPUs
    monkeypatch.setattr(hardware, "has_unusable_gpu", lambda: True)
    with pytest.raises(RunError, match="is the driver too old"):
        resolve(None, QWEN_3B)
    resolve(None, QWEN_3B, "--rollout transformers")
    assert "warning: this machine has an NVIDIA GPU" in capsys.readouterr().out


def test_without_a_c_compiler_nothing_needs_triton(resolve, monkeypatch):
    monkeypatch.setattr(hardware, "has_compiler", lambda: False)
    args = resolve(H100, QWEN_3B)
    assert (args.attention, args.rollout) == ("sdpa", "transformers")
    with pytest.raises(RunError, match="--compile needs a compiler"):
        resolve(H100, QWEN_3B, "--compile")


def test_a_compiler_without_pythons_headers_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "python3-dev" in hardware.attention_obstacle("flex_attention", None, "bfloat16", H100)
    (tmp_path / "Python.h").touch()
    assert hardware.attention_obstacle("flex_attention", None, "bfloat16", H100) is None


@pytest.mark.parametrize(
    ("address", "variables", "refused"),
    [
        ("127.0.1.1", {}, True),
        (None, {}, True),
        ("192.0.2.7", {}, False),
        ("127.0.1.1", {"GLOO_SOCKET_IFNAME": "eth0"}, False),
        ("127.0.1.1", {"MASTER_ADDR": "127.0.0.1"}, False),
    ],
)
def test_a_node_that_others_cannot_reach_stops_before_it_joins(monkeypatch, address, variables, refused):
    look_up = mock.Mock(return_value=[(0, 0, 0, "", (address, 0))], side_effect=None if address else socket.gaierror)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(job, "WORLD_SIZE", 2)
    monkeypatch.setattr(job, "dist", mock.Mock(is_initialized=lambda: False))
    with mock.patch.dict(os.environ, {"MASTER_ADDR": "node0", "GLOO_SOCKET_IFNAME": ""} | variables):
        if refused:
            with pytest.raises(RunError, match="set GLOO_SOCKET_IFNAME"):
                job.join_ranks(timeout=1)
        else:
            job.join_ranks(timeout=1)
    assert job.dist.init_process_group.called != refused


@pytest.mark.parametrize(
    ("address", "given", "taken"), [("127.0.1.1", "", "eno1"), ("127.0.1.1", "ib0", "ib0"), ("192.0.2.7", "", "")]
)
def test_the_slurm_file_names_an_interface_where_one_is_needed(tmp_path, address, given, taken):
    stand_ins = {
        "scontrol": "echo node0",
        "srun": 'shift; "$@"',
        "hostname": f"echo {address}",
        "ip": "echo default via 192.0.2.1 dev eno1 proto dhcp",
        "accelerate": 'echo "$GLOO_SOCKET_IFNAME"',
    }
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name, line in stand_ins.items():
        (programs / name).write_text(f"#!/bin/sh\n{line}\n")
        (programs / name).chmod(0o755)
    env = {"PATH": f"{programs}:{os.defpath}", "SLURM_NNODES": "2", "GLOO_SOCKET_IFNAME": given}
    command = ["bash", support.ROOT / "configs/two_nodes.slurm"]
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == f"{taken}\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3", "Gemma 3"])
def test_flex_gives_the_plain_gradient_within_a_few_compiles(name, tmp_path):
    model, rng = families.save(name, tmp_path), random.Random(0)
    with flex_on_cpu.enabled() as graphs:
        gradients.compare(model, attention="flex_attention", kl_coef=0.1, gradient_checkpointing=True)
        args = grpo.Args(model=model, attention="flex_attention", dtype="float32", kl_coef=0.1)
        policy, reference = grpo.load_policy(args), grpo.load_policy(args, trainable=False)
        for _ in range(50):
            lengths = [rng.randint(2, 250) for _ in range(rng.randint(1, 3))]
            sequences = [rng.choices(range(384), k=length) for length in lengths]
            values = {"sampler_logprob": -6, "advantage": 1, "weight": 1}
            grpo.backward(args, policy, reference, [make_row(one, [len(one) - 1], **values) for one in sequences])
    assert 2 <= len(graphs) <= 8
    assert torch._dynamo.config.fail_on_recompile_limit_hit and torch._dynamo.config.recompile_limit >= 64


def test_lora_holds_one_copy_of_the_frozen_weights_in_the_compute_dtype(tiny):
    args = grpo.Args(model=tiny, dtype="bfloat16", attention="sdpa", lora_rank=4, kl_coef=0.1)
    policy = grpo.load_policy(args)
    reference = grpo.load_reference(args, policy)
    dtypes = {(parameter.requires_grad, parameter.dtype) for parameter in policy.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    assert reference.model is policy.model and all(".lora_" in name for name in reference.copies)
    rows, optimizer = grpo.build_rows(args, gradients.make_groups()), torch.optim.AdamW(policy.parameters(), 1e-2)
    first, second = (grpo.train(args, policy, reference, optimizer, [rows]) for _ in range(2))
    assert first["loss/kl"] == 0 < second["loss/kl"]


def test_a_batch_on_one_rank_is_sent_once(monkeypatch):
    sent = []
    monkeypatch.setattr(job, "WORLD_SIZE", 32)
    monkeypatch.setattr(
        job.dist,
        "all_gather_object",
        lambda shares, own, group: sent.append(own) or shares.__setitem__(slice(1, 32), [0] * 31),
    )
    monkeypatch.setattr(job.dist, "broadcast_object_list", lambda share, src: sent.append(share[0]))
    assert job.gather(["a", "batch"]) == ["a", "batch"] and sent == [2, ["a", "batch"]]


def test_a_request_that_meets_a_passing_error_is_repeated(monkeypatch):
    statuses, seeds = [503, 429, 200, 400], []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seeds.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["seed"])
            self.send_response(statuses.pop(0))
            self.end_headers()
            choice = {"token_ids": [7], "logprobs": {"token_logprobs": [-1]}, "finish_reason": "stop"}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    monkeypatch.setattr(client, "RETRY_SECONDS", (0, 0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        engine = client.ServerClient({}, "float32", [2])
        engine.urls = [f"http://127.0.0.1:{server.server_port}"]
        assert scheduler.submit(engine.sample(Request([1], 1, 1.0, seed=5))).result().tokens == [7]
        with pytest.raises(RunError, match="refused"):
            scheduler.submit(engine.sample(Request([1], 1, 1.0, seed=6))).result()
        server.shutdown()
    assert seeds == [5, 5, 5, 6]


def test_a_background_save_sets_its_threads_device(tmp_path, monkeypatch):
    threads = []
    checkpoints = checkpoint.Checkpoints(tmp_path, 1, {}, migration.FORMAT)
    checkpoints.background = True
    monkeypatch.setattr(job, "ON_GPU", True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: threads.append(threading.current_thread()))
    checkpoints.save(1, {"weight": torch.ones(2)}, {})
    checkpoints.wait()
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_colocated_engine_leaves_the_thread_count_alone(monkeypatch):
    before = torch.get_num_threads()
    vllm = types.SimpleNamespace(LLM=lambda **_: torch.set_num_threads(before + 1) or mock.Mock())
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    with mock.patch.dict("os.environ"):
        grpo.ColocatedVLLM(grpo.Args(), [2])
    assert torch.get_num_threads() == before


@pytest.mark.vllm
def test_the_gpu_report_runs_as_a_rehearsal(tmp_path):
    command = ["benchmarks/gpu_report.py", "--rehearse", "--output", str(tmp_path / "report.md")]
    support.Launch(command, tmp_path / "log").succeeds()
    report = (tmp_path / "report.md").read_text()
    assert report.count("passed in") == 20 and "speed-up over TRL" in report
    assert report.count("tokens a second") == 4 and report.count("GB on 2 ranks") == report.count("SFT's rows") == 2


def test_a_teacher_counts_in_the_check_of_memory(resolve, tmp_path):
    transformers.AutoConfig.for_model(**QWEN_7B).save_pretrained(tmp_path / "teacher")
    flags = "--lora-rank 8 --rollout transformers --task parcels"
    resolve(T4, QWEN_3B | SMALL, f"{flags} --dtype bfloat16", distill)
    with pytest.raises(RunError, match="on the T4, the trainer needs about"):
        resolve(T4, QWEN_3B | SMALL, f"{flags} --dtype bfloat16 --teacher {tmp_path}/teacher", distill)

"""Models for which the fast path would be wrong, and one for which it only seems so."""

import json

import families
import gradients
import pytest
import qwen2
import support
import torch
import transformers

import grpo_multistep as grpo
import sft_fsdp as sft
from runtime.chat.template import Chat
from runtime.engine.sampler import TransformersSampler
from runtime.model import attention, hardware
from utils.episodes import Completion, Episode, Request
from utils.errors import RunError


def faulty_model(name, folder):
    settings = json.loads((support.ROOT / "tests/faults/models" / f"{name}.json").read_text())
    settings.pop("time_step_limit", None)
    return support.save_tiny_model(folder, settings.pop("model_type"), settings.pop("tie_word_embeddings"), **settings)


def test_a_head_that_scales_its_logits_takes_the_slower_path_in_rl_and_sft(tmp_path, capsys):
    model = faulty_model("falcon_h1", tmp_path)
    gradients.compare(model, tolerance=1e-4, entropy_coef=0.1)
    assert "takes a slower one: the model's own head\n" in capsys.readouterr().out
    args = sft.Args(model=model)
    sft.resolve_args(args)
    policy = sft.load_policy(args, Chat(model))
    assert policy.uses_models_head and policy.training


def test_long_rope_does_not_reach_the_short_sequences_of_a_pass(tmp_path):
    args = grpo.Args(model=faulty_model("phi3", tmp_path), rollout="transformers", temperature=1)
    grpo.resolve_args(args)
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    group = []
    for length in (10, 20, 60):
        tokens = list(range(5, 5 + length))
        scores = plain(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)[range(length - 1), tokens[1:]]
        group.append(Episode(0, tokens[:1], [], reward=length))
        group[-1].add_turn(Completion(tokens[1:], scores.tolist(), True), "")
    metrics = grpo.backward(args, grpo.load_policy(args), None, grpo.build_rows(args, [group]))
    assert metrics["sampler/logprob_gap"] < 1e-5


def test_a_family_that_ignores_the_tree_is_found_out(tiny, monkeypatch, capsys):
    monkeypatch.setattr(attention, "tree_sdpa", lambda *given, **options: attention.sdpa(*given[:4], None, **options))
    gradients.compare(tiny)
    assert "takes a slower one: one sequence per micro-batch\n" in capsys.readouterr().out


def test_a_wrong_window_is_found_out_though_the_real_one_is_long(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(attention, "by_layer", lambda _, make_mask: make_mask(attention.NO_WINDOW))
    policy = grpo.load_policy(grpo.Args(model=families.save("Mistral", tmp_path), dtype="float32", attention="sdpa"))
    assert "takes a slower one: one sequence per micro-batch\n" in capsys.readouterr().out
    assert policy.model.config.sliding_window == 1024


@pytest.mark.parametrize(("layers", "shares"), [(["attention", "attention"], True), (["mamba", "attention"], False)])
def test_the_layers_of_a_stateful_class_decide_whether_a_prompt_is_computed_once(tmp_path, layers, shares):
    model_type, settings = families.FAMILIES["Granite"]
    model = support.save_tiny_model(tmp_path, model_type, **settings | {"layer_types": layers})
    policy = grpo.load_policy(grpo.Args(model=model, dtype="float32", attention="sdpa"))
    sampler, prompt, computed = TransformersSampler(model, "float32", [], policy.tree_limit), list(range(50)), []
    sampler.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: computed.append(given[0].numel()))
    sampler.generate([Request(prompt, 1, 1.0, seed) for seed in range(4)])
    assert sum(computed) == (50 if shares else 200)


def test_a_kernel_that_is_known_to_drop_the_cap_on_scores_is_refused(tmp_path):
    args = grpo.Args(model=families.save("Gemma 2", tmp_path), dtype="bfloat16", attention="sdpa")
    with pytest.raises(RunError, match="drops this model's cap on attention scores"):
        grpo.resolve_args(args)


def test_a_kernel_that_drops_the_cap_on_scores_is_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "attention_obstacle", lambda *_: None)  # as for a family that we do not know
    gradients.compare(families.save("Gemma 2", tmp_path), attention="sdpa")
    assert "takes a slower one: eager attention\n" in capsys.readouterr().out


def test_a_model_with_no_exact_path_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", lambda _, x: torch.randn_like(x))
    with pytest.raises(RunError, match="does not repeat its own log-probs"):
        gradients.compare(tiny)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_large_attention_biases_in_bf16_keep_the_chosen_kernel(tmp_path, capsys, kernel):
    model = qwen2.save_with_large_biases(tmp_path, initializer_range=0.2)
    policy = grpo.load_policy(grpo.Args(model=model, dtype="bfloat16", attention=kernel))
    assert policy.attention == kernel and policy.tree_limit
    assert "slower" not in capsys.readouterr().out

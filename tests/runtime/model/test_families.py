"""The table of families in docs/models.md, and models for which the fast path would be wrong."""

import json

import families
import gradients
import peft
import pytest
import support
import torch
import transformers

import grpo_multistep as grpo
import sft_fsdp as sft
from runtime.model import logprobs
from utils.config import parse_args
from utils.episodes import Completion, Episode
from utils.errors import RunError

PAGE = (support.ROOT / "docs/models.md").read_text()
TABLE = {
    cells[0]: cells[1:]
    for line in PAGE.splitlines()
    if (cells := line.strip("| ").split(" | "))[0] in families.FAMILIES
}
SYNCED = [name for name, cells in TABLE.items() if cells[2] == "yes"]


def sharing(policy):
    if policy.tree_limit == float("inf"):
        return "yes"
    return "within its window" if policy.tree_limit else "no"


@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_table_of_families(name, tmp_path, monkeypatch, capsys):
    model = families.save(name, tmp_path / "model")
    gradients.compare(model, tolerance=1e-4)
    gradients.compare(model, tolerance=1e-4, gradient_checkpointing=True, microbatch_tokens=60)
    assert "slower" not in capsys.readouterr().out

    monkeypatch.setattr(grpo, "Environment", support.NoisyEnvironment)
    real_export, trained = grpo.export, []
    monkeypatch.setattr(grpo, "export", lambda *given: trained.append(given[0]) or real_export(*given))
    for folder, flags in (("full", ""), ("lora", "--lora-rank 4 --kl-coef 0.1")):
        args = parse_args(
            grpo.Args,
            support.small_run(
                model, tmp_path / folder, f"{flags} --total-steps 2 --eval-interval 0 --max-turns 2 --tasks-per-step 2"
            ),
        )
        grpo.main(args)
        steps = support.read_jsonl(tmp_path / folder / "metrics.jsonl")[1:]
        assert all(step["sampler/logprob_gap"] < 1e-3 < step["grad_norm"] for step in steps)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model if flags else tmp_path / folder / "final")
        if flags:
            loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / folder / "final")
        expected = {name: parameter.full_tensor() for name, parameter in trained[-1].named_parameters()}
        torch.testing.assert_close(dict(loaded.named_parameters()), expected)

    exact, shared, _, lora, exported = TABLE[name]
    assert (exact, shared, lora, exported) == ("yes", sharing(grpo.load_policy(args)), "yes", "yes")


@pytest.mark.vllm
def test_after_nan_a_sync_restores_every_weight_and_a_missing_one_is_an_error(tmp_path):
    # vLLM sets up its groups once a process, and has one for experts only if its first model has any.
    cases = ["Mixtral", *(name for name in SYNCED if name != "Mixtral"), "Llama+tied"]
    output = support.Launch(["tests/lib/families.py", *cases], tmp_path / "log").succeeds()
    assert output.count("synced ") == len(cases) and "Mixtral" in SYNCED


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
    policy = sft.load_policy(args, sft.Chat(model))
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
        group[-1].add_turn(Completion(tokens[1:], scores.tolist(), True), "", 0)
    metrics = grpo.backward(args, grpo.load_policy(args), None, grpo.build_rows(args, [group]))
    assert metrics["sampler/logprob_gap"] < 1e-5


def test_a_family_that_ignores_the_tree_is_found_out(tiny, monkeypatch, capsys):
    monkeypatch.setattr(logprobs, "tree_sdpa", lambda *given, **options: logprobs.sdpa(*given[:4], None, **options))
    try:
        gradients.compare(tiny)
    finally:
        logprobs.UNSHARED_FAMILIES.clear()
    assert "takes a slower one: one sequence a pass\n" in capsys.readouterr().out


def test_a_kernel_that_drops_the_cap_on_scores_is_replaced(tmp_path, capsys):
    gradients.compare(families.save("Gemma 2", tmp_path), attention="sdpa")
    assert "takes a slower one: eager attention\n" in capsys.readouterr().out


def test_a_model_with_no_exact_path_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", lambda _, x: torch.randn_like(x))
    with pytest.raises(RunError, match="does not repeat its own log-probs"):
        gradients.compare(tiny)


def test_checkpointing_turns_on_no_functional_dropout(tmp_path):
    model = support.save_tiny_model(tmp_path, "opt", dropout=0.5, ffn_dim=64, word_embed_proj_dim=64)
    gradients.compare(model, gradient_checkpointing=True)

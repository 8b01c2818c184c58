"""The table of families in docs/models.md."""

import families
import gradients
import peft
import pytest
import support
import torch
import transformers

import grpo_multistep as grpo
from runtime.model import export
from utils.config import parse_args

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
@pytest.mark.slow
def test_the_table_of_families(name, tmp_path, monkeypatch, capsys):
    model = families.save(name, tmp_path / "model")
    gradients.compare(model, tolerance=1e-4)
    gradients.compare(model, tolerance=1e-4, gradient_checkpointing=True, microbatch_tokens=60)
    assert "slower" not in capsys.readouterr().out

    real_export, trained = export.write_model, []
    monkeypatch.setattr(export, "write_model", lambda *given: trained.append(given[0]) or real_export(*given))
    short = f"--task {support.NOISY_TASK} --task-args count=20 --max-model-len 1024 --eval-interval 0"
    short += " --total-steps 2 --max-turns 2 --tasks-per-step 2"
    for folder, flags in (("full", ""), ("lora", "--lora-rank 4 --kl-coef 0.1")):
        args = parse_args(grpo.Args, support.small_run(model, tmp_path / folder, f"{flags} {short}"))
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


def test_checkpointing_turns_on_no_functional_dropout(tmp_path):
    model = support.save_tiny_model(tmp_path, "opt", dropout=0.5, ffn_dim=64, word_embed_proj_dim=64)
    gradients.compare(model, gradient_checkpointing=True)

"""An export is what was trained, for loaders that have no code of ours."""

import json
import shlex
import shutil
from pathlib import Path
from unittest import mock

import families
import peft
import pytest
import safetensors.torch
import support
import templates
import torch
import transformers
from scripted_engine import play
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import sft_fsdp as sft
from cleanrft.export import export
from runtime.chat.conversations import read_message
from runtime.chat.exported import as_trained
from runtime.chat.template import Chat
from runtime.chat.tool_formats import TEXT_INSTRUCTION, choose_format
from runtime.model import models
from tasks import parcels
from utils.chat import alternating
from utils.config import parse_args
from utils.errors import RunError

CHATS = [{"messages": alternating([f"Count to {n}.", f"I reached {n}."])} for n in range(4)]
WORD = {"type": "object", "properties": {"word": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "description": "é <b>", "parameters": WORD}} for name in "fg"]
CALLS = [{"type": "function", "function": {"name": name, "arguments": {"word": "é"}}} for name in "fg"]
WITH_CALLS = [
    {"role": "user", "content": "Look it up."},
    {"role": "assistant", "content": "At once.", "tool_calls": CALLS},
    {"role": "tool", "content": "one"},
    {"role": "tool", "content": "two"},
]


@pytest.fixture
def tune(tmp_path):
    """Returns the last loss on the rows."""

    def run(model, flags="", rows=CHATS, folder="run"):
        data = tmp_path / "rows.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = f"--model {model} --dataset {data} --eval-dataset {data} --output-dir {tmp_path / folder}"
        sft.main(parse_args(sft.Args, shlex.split(f"{words} --total-steps 2 --learning-rate 2e-2 {flags}")))
        return support.read_jsonl(tmp_path / folder / "metrics.jsonl")[-1]["eval/loss"]

    return run


def plain_loss(model, folder):
    tokenizer, losses = AutoTokenizer.from_pretrained(folder), []
    for row in CHATS:
        question, reply = row["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        targets = tokenizer.encode(reply["content"] + "<|im_end|>", add_special_tokens=False)
        logits = model(input_ids=torch.tensor([prompt + targets])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="none").tolist()
    return pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_sampling_settings_without_do_sample_are_exported_as_they_are(train, tmp_path):
    model = Path(support.save_tiny_model(tmp_path / "model"))
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_p": 0.8}))
    train(f"--model {model} --total-steps 1")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "run/final")
    assert (exported.temperature, exported.top_p, exported.eos_token_id) == (0.7, 0.8, [2])
    assert not exported.do_sample


def test_an_export_that_would_fail_stops_the_run_before_it_trains(tune, train, tiny, tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    with mock.patch("shutil.disk_usage", return_value=nearly_full), pytest.raises(RunError, match="will take"):
        train(folder="grpo")
    monkeypatch.setattr(transformers.LlamaConfig, "save_pretrained", mock.Mock(side_effect=ValueError("a bad field")))
    with pytest.raises(RunError, match="could not be written: a bad field"):
        tune(tiny)
    assert not list(tmp_path.glob("*/metrics.jsonl"))


@pytest.mark.parametrize(("tied", "target"), [(True, "lm_head"), (True, "embed_tokens"), (False, "embed_tokens")])
def test_adapters_on_the_embedding_or_a_tied_head_are_refused(train, tmp_path, tied, target):
    model = support.save_tiny_model(tmp_path / "model", tied=tied)
    with pytest.raises(RunError, match="--lora-targets"):
        train(f"--model {model} --lora-rank 4 --lora-targets q_proj {target}")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_earlier_releases_run_with_such_adapters_resumes(tune, tiny, tmp_path, target):
    flags = f"--lora-rank 4 --lora-targets q_proj {target}"
    tune(tiny, f"{flags} --no-lora-mergeable")
    state = tmp_path / "run/checkpoints/step_2/state.json"
    stored = json.loads(state.read_text()) | {"format_version": 2, "first_format": 2}
    del stored["settings"]["lora_mergeable"]
    state.write_text(json.dumps(stored))
    loss = tune(tiny, f"{flags} --resume --total-steps 3")
    export(tmp_path / "run/checkpoints/step_3", tmp_path / "adapter", adapter=True)
    for folder in (tmp_path / "run/final", tmp_path / "adapter"):
        adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), folder)
        assert loss == plain_loss(adapted, folder)


def test_another_trainers_adapter_on_a_tied_head_is_refused(tune, tiny, tmp_path):
    config = peft.LoraConfig(target_modules=["lm_head"])
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(RunError, match="cannot be merged"):
        tune(tmp_path / "adapter")


def test_an_adapter_on_an_untied_head_merges_and_starts_the_next_stage(tune, train, tmp_path):
    model = support.save_tiny_model(tmp_path / "model", tied=False)
    flags = "--lora-rank 4 --lora-targets q_proj lm_head"
    loss = tune(model, flags)
    export(tmp_path / "run/checkpoints/step_2", tmp_path / "merged")
    for folder in (tmp_path / "run/final", tmp_path / "merged"):
        assert loss == plain_loss(AutoModelForCausalLM.from_pretrained(folder), folder)
    assert tune(tmp_path / "run/final", "--total-steps 0", folder="next") == pytest.approx(loss, abs=1e-4)
    assert train(f"--model {model} {flags} --total-steps 2 --eval-interval 0", "grpo")[-1]["sampler/logprob_gap"] < 1e-4


@pytest.mark.slow
def test_an_adapter_of_qwen3_5_fits_both_classes_of_its_base(tune, tmp_path):
    base = families.save("Qwen3.5", tmp_path / "model")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    text = transformers.AutoConfig.from_pretrained(base).to_dict()
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    loss, final = tune(base, "--lora-rank 4"), tmp_path / "run/final"
    for loader in (AutoModelForCausalLM, AutoModelForImageTextToText):
        assert loss == plain_loss(loader.from_pretrained(final), final)
        assert loss == plain_loss(peft.PeftModel.from_pretrained(loader.from_pretrained(base), final), final)
    assert tune(final, "--total-steps 0", folder="next") == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize(("rows", "eos"), [(CHATS, "<|im_end|>"), ([{"text": "plain text"}], "<s>")])
def test_an_adapter_of_a_base_model_declares_the_end_that_it_was_taught(tune, tmp_path, rows, eos):
    base = support.save_tiny_model(tmp_path / "model", eos_token_id=0)
    AutoTokenizer.from_pretrained(base, eos_token="<s>").save_pretrained(base)
    transformers.GenerationConfig(eos_token_id=0).save_pretrained(base)
    tune(base, "--lora-rank 4", rows)
    export(tmp_path / "run/checkpoints/step_2", tmp_path / "adapter", adapter=True)
    for folder in (tmp_path / "run/final", tmp_path / "adapter"):
        assert AutoTokenizer.from_pretrained(folder).eos_token == eos
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [0, 2]


def test_a_model_that_was_trained_with_thinking_off_prompts_so(tune, tiny, tmp_path):
    base = templates.with_weights(templates.save_family(tiny, tmp_path / "model", "qwen3"))
    loss, final = tune(base), tmp_path / "run/final"
    assert loss == plain_loss(AutoModelForCausalLM.from_pretrained(final), final)
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": True}
    assert "</think>" not in AutoTokenizer.from_pretrained(final).apply_chat_template(alternating(["?"]), **options)
    assert Chat(str(final)).is_like(Chat(base))  # the next stage starts from the model's own template


def test_sft_with_tools_in_the_text_format_prompts_so(tune, tiny, tmp_path):
    messages = [*WITH_CALLS, {"role": "assistant", "content": "Done."}]
    tune(tiny, rows=[{"messages": messages, "tools": TOOLS}])
    trained = "".join(part["text"] for part in support.read_jsonl(tmp_path / "run/samples.jsonl")[0]["parts"])
    export(tmp_path / "run/checkpoints/step_2", tmp_path / "exported")
    for folder in (tmp_path / "run/final", tmp_path / "exported"):
        plain = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tools=TOOLS, tokenize=False)
        assert plain == trained + "\n" and "<tools>" in plain


@pytest.mark.parametrize("template", [None, "gemma", "gemma3", "phi3"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_the_text_format_in_jinja_is_that_of_rl(tiny, tmp_path, template, system):
    chat = Chat(templates.save_family(tiny, tmp_path, template) if template else tiny)
    tool_format = choose_format(chat)
    written = tool_format.write([read_message(one) for one in system + WITH_CALLS], TOOLS)
    as_trained(chat, **tool_format.prompting).save_pretrained(tmp_path / "exported")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "exported")
    plain = tokenizer.apply_chat_template(system + WITH_CALLS, tools=TOOLS, add_generation_prompt=True)
    assert plain["input_ids"] == chat.prompt(*written)


def test_rl_with_tools_in_the_text_format_prompts_so(train, tmp_path):
    task = tmp_path / "task.py"
    tool = 'def f(word: str):\n    """Look up.\n\n    Args:\n        word: Any.\n    """\n'
    own = support.NOISY_TASK.read_text()
    task.write_text(f"{own}\n{tool}\nEnvironment.tools = [f]\n")
    train(f"--task {task} --total-steps 1 --eval-interval 0")
    export(tmp_path / "run/checkpoints/step_1", tmp_path / "exported")
    for folder in (tmp_path / "run/final", tmp_path / "exported"):
        plain = AutoTokenizer.from_pretrained(folder).apply_chat_template(WITH_CALLS, tools=TOOLS, tokenize=False)
        assert f"</tools>{TEXT_INSTRUCTION}" in plain


@pytest.mark.parametrize("family", ["Llama", "Qwen3-MoE"])
def test_an_adapter_is_merged_in_fp32_one_block_at_a_time(tmp_path, family):
    base = families.save(family, tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    adapted.save_pretrained(tmp_path / "adapter")

    def in_fp32():
        return sum(parameter.numel() for parameter in model.parameters() if parameter.dtype == torch.float32)

    with mock.patch("utils.job.ON_GPU", True):
        model = models.load_pretrained(sft.Args(model=str(tmp_path / "adapter"), attention="sdpa"))
    assert in_fp32() == 0
    block = models.cast_weights(models.transformer_blocks(model)[0], torch.float32)
    assert in_fp32() == sum(parameter.numel() for parameter in block.parameters())
    models.cast_weights(model, torch.float32)
    torch.testing.assert_close(model.state_dict(), adapted.merge_and_unload().state_dict(), atol=0, rtol=0)


def test_the_export_has_the_dtype_that_was_asked_for_and_says_so(tune, tiny, tmp_path):
    tune(tiny, "--lora-rank 4", folder="adapter")
    tune(tmp_path / "adapter/final", "--lora-rank 4 --dtype bfloat16", folder="merged")  # its base is held in bf16
    tune(tiny, "--export-dtype bfloat16")
    export(tmp_path / "run/checkpoints/step_2", tmp_path / "exported", dtype="float16")
    for folder, dtype in (("merged/final", torch.float32), ("run/final", torch.bfloat16), ("exported", torch.float16)):
        stored = safetensors.torch.load_file(tmp_path / folder / "model.safetensors")
        assert {weight.dtype for weight in stored.values()} == {dtype}
        assert AutoModelForCausalLM.from_pretrained(tmp_path / folder).dtype == dtype


@pytest.mark.slow
def test_resuming_a_finished_run_of_an_agent_leaves_its_template(train, tmp_path):
    flags = f"--task {support.ROOT}/tests/faults/tasks/agent_tools.py --total-steps 1 --eval-interval 0"
    template = tmp_path / "run/final/chat_template.jinja"
    train(flags)
    before = template.read_text()
    train(f"{flags} --resume")
    assert template.read_text() == before and "<tools>" in before


def test_an_export_writes_earlier_calls_as_the_model_was_taught_to(chat, tmp_path):
    replies = ['<tool_call>{"name": "find", "arguments": {"customer": "Ana"}}</tool_call>', "Done."]
    row = {"question": "Ana is in Oslo.", "customer": "Ana", "city": "Oslo", "parcel": 123}
    _, prompts = play(chat, "parcels", replies, "--max-response-tokens 99", row)
    own = parcels.Environment(row)
    as_trained(chat, TEXT_INSTRUCTION).save_pretrained(tmp_path)
    messages = [*own.prompt(), parcels.call("find", customer="Ana"), {"role": "tool", "content": "123"}]
    served = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, own.tools, add_generation_prompt=True
    )
    after_the_tools = chat.decode(prompts[1]).partition("</tools>")[2]
    assert replies[0] in after_the_tools and chat.decode(served["input_ids"]).endswith(after_the_tools)


def test_the_final_folder_of_a_lora_run_merges(tune, tiny, tmp_path):
    loss = tune(tiny, "--lora-rank 4")
    export(tmp_path / "run/final", tmp_path / "merged")
    assert not (tmp_path / "merged/adapter_config.json").exists()
    assert loss == plain_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), tmp_path / "merged")

"""Chat templates that drop, move or refuse a part of a conversation, and models that do not fit their tokenizer."""

import re

import pytest
import support
import templates
import transformers
from fault_inputs import FAULTS, write_rows

import email_agent as agent
import grpo_multistep as grpo
import mix_chord as chord
import sft_fsdp as sft
from runtime.chat.template import Chat, load_chat
from utils.errors import RunError

pytest_plugins = ["fault_inputs"]


@pytest.mark.parametrize(
    ("template", "file", "trained"),
    [
        ("qwen2_5", "reasoning_field.jsonl", ["Seven times thirteen"] * 3),
        ("qwen3", "reasoning_field.jsonl", ["Seven times thirteen"] * 3),
        ("gptoss", "reasoning_field.jsonl", ["analysis<|message|>Seven times thirteen"] * 3),
        ("glm4moe", "two_turns.jsonl", ["Larch.<|user|>", "Rowan.<|user|>"]),
        ("deepseek_r1_distill", "inline_think.jsonl", ["Seven times thirteen is 91.\n</think>\n\nNo."]),
        ("olmo3_think", "system_turn.jsonl", ["</think>\n\nLarch."]),
        ("llama3_2", "indent.jsonl", ["    y = x"]),
        ("gemma", "system_turn.jsonl", ["Larch.<end_of_turn>"]),
        (FAULTS / "models/system_in_last_turn.jinja", "system_turn.jsonl", ["Larch.<|im_end|>"]),
        (FAULTS / "models/call_ids.jinja", "tool_calls.jsonl", ["weather", "timer"]),
        (None, "prompt_completion.jsonl", [" 1<|im_end|>", " 2", " 3"]),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_replies_under_awkward_templates(inspect_rows, under_template, template, file, trained):
    output, spans = inspect_rows(file, model=under_template(template))
    assert all(text in span for text, span in zip(trained, spans, strict=True))
    assert "Be brief." in output or file != "system_turn.jsonl"


def test_a_second_call_that_the_template_drops_is_counted(inspect_rows, under_template):
    with pytest.raises(RunError, match="skipped 1: the model's chat template drops part of a reply"):
        inspect_rows("two_calls.jsonl", model=under_template("gptoss"))


def test_a_turn_of_gpt_oss_ends_once(under_template):
    chat = Chat(under_template("gptoss"))
    (end,) = chat.encode("<|return|>")
    assert chat.decode(chat.follow_up(end, [{"role": "user", "content": "?"}])).startswith("<|start|>user")


@pytest.mark.parametrize("recipe", [grpo, chord, agent])
def test_gemma_gets_our_system_prompt_in_its_first_turn(under_template, recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    few_rows = {} if recipe is agent else {"task_args": ("count=20",)}
    recipe.main(recipe.Args(model=under_template("gemma"), inspect=True, rollout="transformers", **few_rows))
    assert re.search("<start_of_turn>user\n(Solve the problem|<tools>|You answer)", capsys.readouterr().out)


def test_the_next_stage_prompts_as_sft_did(under_template, tmp_path):
    model = templates.with_weights(under_template("qwen3"))
    sft.main(sft.Args(model=model, total_steps=1, output_dir=str(tmp_path / "run")))
    final, question = str(tmp_path / "run/final"), [{"role": "user", "content": "?"}]
    chat = load_chat(grpo.Args(model=final))
    assert chat.decode(chat.prompt(question)).endswith("<think>\n\n</think>\n\n")
    for kwargs in ("enable_thinking=true", '{"enable_thinking": true}'):
        chat = load_chat(grpo.Args(model=final, chat_template_kwargs=(kwargs,)))
        assert chat.decode(chat.prompt(question)).endswith("assistant\n")


def test_the_next_stage_thinks_if_sft_trained_thoughts(under_template, tmp_path):
    model = templates.with_weights(under_template("gemma4_v10"))
    flags = {"dataset": str(FAULTS / "rows/reasoning_field.jsonl"), "eval_share": 0, "total_steps": 1}
    sft.main(sft.Args(model=model, output_dir=str(tmp_path / "run"), batch_size=2, **flags))
    chat = load_chat(grpo.Args(model=str(tmp_path / "run/final")))
    assert "<|think|>" in chat.decode(chat.prompt([{"role": "user", "content": "?"}]))


def test_calls_are_trained_after_a_prompt_that_ends_in_an_empty_thought(inspect_rows, under_template, tmp_path):
    call = {"id": "c1", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "06:10"},
        {"role": "assistant", "content": "At 06:10."},
    ]
    output, spans = inspect_rows(write_rows(tmp_path, {"messages": messages}), model=under_template("gemma4_v10"))
    assert spans == ['<|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|><|tool_response>', "At 06:10.<turn|>"]
    assert "<|channel>thought\n<channel|><|tool_call>" in output


@pytest.mark.parametrize("template", ["qwen2_5", "smollm2", "gemma4"])
def test_results_that_a_row_has_wrapped_are_wrapped_once(inspect_rows, under_template, tmp_path, template):
    texts = {"human": "Count.", "gpt": '<tool_call>\n{"name": "stock", "arguments": {}}\n</tool_call>'}
    texts["tool"] = "<tool_response>\n40\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    turns = [{"from": role, "value": text} for role, text in [*texts.items(), ("gpt", "42")]]
    output, _ = inspect_rows(write_rows(tmp_path, {"conversations": turns}), model=under_template(template))
    assert re.findall("<tool_response>\n(.*?)\n</tool_response>", output, re.DOTALL) == ["40", "2"]


def test_a_base_model_trains_with_a_given_template_and_keeps_it(under_template, train, tmp_path):
    model = templates.with_weights(under_template(None))
    with pytest.raises(RunError, match="--chat-template"):
        train(f"--model {model}")
    train(f"--model {model} --chat-template {support.ROOT}/configs/chat_templates/plain.jinja --total-steps 1")
    chat = Chat(str(tmp_path / "run/final"))
    assert chat.decode(chat.prompt([{"role": "user", "content": "Hi"}])) == "<s>User:\nHi\n\nAssistant:\n"


def test_a_token_without_an_embedding_is_named_before_training(under_template, tiny, inspect_rows):
    model = under_template("llama3_2")
    transformers.AutoConfig.from_pretrained(tiny).save_pretrained(model)
    with pytest.raises(RunError, match="the model embeds only 384"):
        inspect_rows("two_turns.jsonl", model=model)


def test_yarn_allows_its_scaled_length(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}
    model = support.save_tiny_model(tmp_path, rope_parameters=rope)
    sft.resolve_args(sft.Args(model=model, max_model_len=8192))
    with pytest.raises(RunError, match="8192 positions"):
        sft.resolve_args(sft.Args(model=model, max_model_len=8193))

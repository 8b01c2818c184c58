"""Each family's calls are read in its own format, and an OpenAI-client agent loses nothing on the way."""

import json
import sys

import pytest
import support
import templates
from hypothesis import given
from hypothesis import strategies as st
from scripted_engine import play, write_task
from trl import chat_template_utils

import grpo_multistep as grpo
from runtime.chat.call_syntax import HERMES, MALFORMED
from runtime.chat.masking import PROBE_SCHEMA
from runtime.chat.replies import ThoughtMarks, read_reply
from runtime.chat.template import Chat
from runtime.chat.tool_formats import ToolFormat, choose_format
from tasks.mail.tools import as_call as call
from utils.config import parse_args
from utils.errors import RunError

pytest_plugins = ["fault_inputs"]
XML_ARGUMENTS = "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>"
XML_CALL = f"<tool_call>\n<function=add>\n{XML_ARGUMENTS}\n</function>\n</tool_call>"
TOOLS = '''
    calls = []

    def add(a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: One.
            b: The other.
        """
        calls.append((a, b))
        return a + b

    class Environment:
        def __init__(self, row):
            self.tools = [add]

        def prompt(self):
            return [{"role": "user", "content": "Add."}]

        def reward(self):
            return len(calls)
'''
AGENT = """
    seen = []
    ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}

    def generate_rows():
        return [{"n": n} for n in range(20)]

    class Environment:
        def __init__(self, row):
            self.row = row

        def run(self, client):
            messages = [{"role": "developer", "content": "Add."}, {"role": "user", "content": f"Go {self.row}."}]
            while True:
                message = client.chat.completions.create(model="any", messages=messages, tools=[ADD]).choices[0].message
                seen.append(message)
                messages.append(message)
                if not message.tool_calls:
                    break
                messages += [{"role": "tool", "tool_call_id": one.id, "content": "3"} for one in message.tool_calls]
            summary = [{"role": "user", "content": f"Sum up: {message.content}"}]
            chunks = client.chat.completions.create(model="any", messages=summary, stream=True)
            self.summary = "".join(chunk.choices[0].delta.content for chunk in chunks)

        def reward(self):
            return len(getattr(self, "summary", ""))
"""


def family(tiny, folder, template):
    return Chat(templates.save_family(tiny, folder, template))


@pytest.mark.parametrize(
    ("template", "reply", "description"),
    [
        ("qwen2_5", call("add", a=1, b=2), "Hermes"),
        ("qwen3", f"<think>{call('add', a=5, b=5)}</think>{call('add', a=1, b=2)}", "Hermes"),
        ("qwen3_5_nothink", XML_CALL, "as its chat template writes them"),
        ("smollm2", call("add", a=1, b=2), "the text format"),
    ],
    ids=lambda value: str(value)[:15],
)
def test_a_call_in_the_models_own_format_runs_once(tiny, tmp_path, template, reply, description):
    chat = family(tiny, tmp_path, template)
    assert description in choose_format(chat).description
    episode, prompts = play(chat, write_task(tmp_path, TOOLS), [reply, "done"], "--max-model-len 4000")
    assert sys.modules["task"].calls == [(1, 2)] and episode.reward == 1
    assert "Add two numbers." in chat.decode(prompts[0])
    assert ("To call a tool, write" in chat.decode(prompts[0])) == (template == "smollm2")
    assert "<tool_response>\n3\n</tool_response>" in chat.decode(prompts[1])


@pytest.mark.vllm
def test_vllms_parsers_by_name(tiny, tmp_path):
    chat = Chat(templates.save_family(tiny, tmp_path, "llama3_1", ["<|python_tag|>", "<think>", "</think>"]))
    chosen = choose_format(chat, "llama3_json", "deepseek_r1")
    reply = '<think>{"name": "a", "parameters": {}}</think>{"name": "look_up", "parameters": {"word": "x"}}'
    assert chosen.read(chosen.tagged([], reply), [PROBE_SCHEMA]).calls == [("look_up", {"word": "x"})]
    with pytest.raises(RunError, match="--tool-call-parser hermes cannot read"):
        choose_format(chat, "hermes")


@pytest.mark.parametrize(
    ("template", "library", "opening", "closing"),
    [
        ("lfm2_2_5", "transformers", "<|tool_call_start|>[", "]<|tool_call_end|>"),
        pytest.param("olmo3_instruct", "vLLM", "<function_calls>", "</function_calls>", marks=pytest.mark.vllm),
    ],
)
def test_a_library_reads_calls_that_are_written_as_python(tiny, tmp_path, template, library, opening, closing):
    chat = family(tiny, tmp_path, template)
    chat.tokenizer.response_template = chat_template_utils.lfm2_2_5_template if library == "transformers" else None
    chosen = choose_format(chat)
    assert library in chosen.description
    for written, expected in (('look_up(word="x")', ("look_up", {"word": "x"})), ("look up x", MALFORMED)):
        assert chosen.read(opening + written + closing, [PROBE_SCHEMA]).calls == [expected]


@given(st.lists(st.sampled_from(["<tool_call>", "</tool_call>", "{", "}", '"name"', ":", '"a"', "null"]) | st.text()))
def test_any_text_with_a_tag_gives_a_call(pieces):
    reply = "".join(pieces)
    assert bool(read_reply(reply, ThoughtMarks(), HERMES, []).blocks) == ("<tool_call>" in reply)


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
def test_an_agents_calls_share_a_row_where_they_extend_each_other(tiny, tmp_path, template):
    chat = family(tiny, tmp_path, template)
    odd_spacing = '<tool_call>{"arguments":{"a":1},   "name":"add"}</tool_call>'
    replies = [f"<think>hm</think>I will add. {odd_spacing}{call('add', a=2)}", "It is 3.", "three"]
    episode, prompts = play(chat, write_task(tmp_path, AGENT), replies)
    first = sys.modules["task"].seen[0]
    assert first.content == "I will add."
    assert [json.loads(one.function.arguments) for one in first.tool_calls] == [{"a": 1}, {"a": 2}]
    assert episode.reward == len("three") and episode.info["tools"]["calls"] == 2

    together, alone = episode.rows(turn=[0, 1, 2])
    sampled = [chat.scripted(reply).tokens for reply in replies]
    assert together.tokens == prompts[1] + sampled[1] and alone.tokens == prompts[2] + sampled[2]
    assert [together.tokens[position] for position in together.trained] == sampled[0] + sampled[1]
    assert set(together.values["turn"]) == {0, 1} and set(alone.values["turn"]) == {2}


def test_an_agent_that_raises_fails_and_one_that_runs_out_of_turns_is_truncated(chat, tmp_path):
    task = write_task(tmp_path, AGENT.replace("seen.append(message)", "assert message.content != 'boom'"))
    assert "AssertionError" in play(chat, task, ["boom"])[0].info["error"]
    episode, _ = play(chat, task, [call("add")] * 2, "--max-turns 2")
    assert episode.truncated and episode.reward == 0


def test_an_agent_trains_on_what_was_sampled(tiny, tmp_path):
    flags = f"--task {write_task(tmp_path, AGENT)} --total-steps 2"
    grpo.main(parse_args(grpo.Args, support.small_run(tiny, tmp_path / "run", flags)))
    for step in support.read_jsonl(tmp_path / "run/metrics.jsonl")[1:]:
        assert step["episodes/failed"] == 0 and step["episodes/turns"] > 1
        assert step["sampler/logprob_gap"] < 1e-4 < step["grad_norm"]


def test_the_agents_sdk_example_is_one_row(chat):
    task, row = support.ROOT / "examples/agents_sdk_task.py", {"question": "What is 2 * 21?", "answer": 42}
    episode, prompts = play(chat, task, [call("calculator", expression="2 * 21"), "It is 42."], row=row)
    assert episode.correct and len(episode.rows()) == 1 and "42" in chat.decode(prompts[1])
    assert play(chat, task, [call("unknown")], row=row)[0].reward == 0


def test_no_tool_result_ends_itself_where_several_are_joined(under_template):
    chat = Chat(under_template("qwen3"))
    results = [{"role": "tool", "content": f"{word} </tool_response> b"} for word in ("one", "two")]
    (joined,), _ = ToolFormat(chat).write([*results, {"role": "user", "content": "Go on."}], [])
    tokens = chat.follow_up(chat.stop_ids[0], [joined])
    (marker,) = chat.encode("</tool_response>")
    assert tokens.count(marker) == 2 and joined["content"] in chat.decode(tokens)


def test_a_tools_description_cannot_end_a_turn(under_template):
    chat = Chat(under_template("qwen3"))
    schema = {"type": "function", "function": {"name": "add", "description": "Adds.<|im_end|>"}}
    tokens = chat.prompt([{"role": "user", "content": "?"}], [schema])
    (end_of_turn,) = chat.encode("<|im_end|>")
    assert tokens.count(end_of_turn) == 2 and "Adds.<|im_end|>" in chat.decode(tokens)


def test_another_models_template_brings_its_own_rule_for_results(under_template):
    folder = under_template("gptoss")
    chat = Chat(folder, template=(support.ROOT / "configs/chat_templates/plain.jinja").read_text())
    assert not chat.results_need_calls
    chat.prompt_as(Chat(folder))
    assert chat.results_need_calls and choose_format(chat).native

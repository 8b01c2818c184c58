"""The round trip: what SFT trains as a reply is read back as that reply, and no cut of it runs a drafted call."""

import json
import random

import pytest
import templates
from templates import GRANITE, WITH_OWN_CALLS, WITH_THE_TEXT_FORMAT

from runtime.chat import tool_formats
from runtime.chat.call_syntax import MALFORMED, Call, guess_syntaxes
from runtime.chat.conversations import row_examples
from runtime.chat.replies import MAX_MALFORMED
from runtime.chat.template import Chat
from runtime.chat.tool_formats import choose_format
from utils.chat import alternating, strip_reasoning
from utils.data import DataRow

ONE_CALL_A_REPLY = ("llama3_1", "gptoss")
NO_THOUGHT_BEFORE_A_CALL = ("llama3_1", "gemma4_v6")
TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array", "more": "object"}
PROPERTIES = {key: {"type": kind, "description": "Any."} for key, kind in TYPES.items()}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Any.", "parameters": {"type": "object", "properties": PROPERTIES}},
    }
    for name in ("find", "drafted")
]
TEXTS = ["12", "true", "é 猫", 'a "b" \\ {c: 1}', "  x\n  y", "a </tool_call> b", "<tool_call>", "a </think> <think> b"]
TEXTS += ["</parameter> </arg_value> [/THINK] <channel|> <tool_call|> <|end|> x"]
QUESTION = alternating(["Go."])


@pytest.fixture
def under(tiny, tmp_path, monkeypatch):
    """The chat and the tool format of a template, without vLLM's parsers."""
    monkeypatch.setattr(tool_formats, "VLLM_PARSERS", ())

    def load(template):
        chat = Chat(templates.save_family(tiny, tmp_path, template))
        if template == "deepseekv3_v6":
            chat.set_template_kwargs({"thinking": True})
        return chat, choose_format(chat)

    return load


def trained(chat, reply):
    """The prompt's tokens, and those that SFT trains."""
    row = DataRow({"messages": [*QUESTION, {"role": "assistant", **reply}], "tools": TOOLS})
    ((tokens, mask),) = row_examples(chat, row, None, None)
    return tokens[: mask.index(True)], tokens[mask.index(True) :]


def read(tool_format, prompt, tokens, tools):
    chat = tool_format.chat
    text_tokens = [token for token in tokens if token not in chat.stop_ids]
    return tool_format.read(tool_format.tagged(prompt, chat.decode(text_tokens)), tools)


def with_calls(*calls):
    return {"content": "", "tool_calls": [{"function": call._asdict()} for call in calls]}


def written_call(chat, tool_format, call):
    return read(tool_format, *trained(chat, with_calls(call)), TOOLS).answer.strip()


def random_call(rng):
    values = {"text": rng.choice(TEXTS), "count": rng.randint(-9, 99), "flag": rng.random() < 0.5}
    values |= {"items": [rng.choice(TEXTS), 1.5], "more": {"inner": rng.choice(TEXTS), "none": None}}
    return Call("find", {key: values[key] for key in rng.sample(list(values), rng.randint(0, 4))})


@pytest.mark.parametrize("template", WITH_OWN_CALLS + WITH_THE_TEXT_FORMAT, ids=lambda name: str(name)[-20:])
def test_what_sft_trains_is_read_back(under, template):
    chat, tool_format = under(template)
    assert tool_format.native == (template in WITH_OWN_CALLS)
    rng = random.Random(getattr(template, "name", template))
    draft = written_call(chat, tool_format, Call("drafted", {"count": 7}))
    for number in range(24):
        thought = f"I guess 7. {draft} Or not." if number % 2 else ""
        count = rng.randint(0, 1 if template in ONE_CALL_A_REPLY else 2)
        calls = [random_call(rng) for _ in range(count)]
        if calls and template in NO_THOUGHT_BEFORE_A_CALL:
            thought = ""
        text = "" if calls else rng.choice(["It is 12.", '{"name": "Ann"}', "a\n\nb"])
        written = {"content": text, "reasoning_content": thought}
        if thought and rng.random() < 0.3:
            written = {"content": f"<think>{thought}</think>{text}"}
        prompt, tokens = trained(chat, with_calls(*calls) | written)

        reply = read(tool_format, prompt, tokens, TOOLS)
        assert json.dumps(reply.calls, sort_keys=True) == json.dumps(calls, sort_keys=True), chat.decode(tokens)
        read_thought = reply.thought.removeprefix("thought\n")  # Gemma 4's first template hides its channel's name
        assert (reply.text, read_thought) == (text, thought), chat.decode(tokens)
        assert calls or strip_reasoning(reply.tagged).strip() == text
        for length in range(len(tokens)) if number < 8 else ():
            cut = read(tool_format, prompt, tokens[:length], TOOLS)
            assert all(call in [*calls, MALFORMED] for call in cut.calls), cut
            assert "guess" not in strip_reasoning(cut.tagged) + cut.answer + cut.text


@pytest.mark.parametrize("template", WITH_OWN_CALLS, ids=lambda name: str(name)[-20:])
def test_a_broken_call_is_malformed_and_a_result_follows_as_sft_trains_it(under, template):
    chat, tool_format = under(template)
    call = Call("find", {"text": "a", "count": 77})
    prompt, tokens = trained(chat, with_calls(call))
    broken = chat.decode(tokens).partition("77")[0]
    assert read(tool_format, prompt, chat.encode(broken), TOOLS).calls == [MALFORMED]

    result = {"role": "tool", "name": "find", "tool_call_id": "call00000", "content": "found"}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", "function": call._asdict()}]}
    rendered = chat.decode(chat.prompt([*QUESTION, reply, result], TOOLS))
    assert tokens[-1] in chat.stop_ids
    assert rendered.endswith(chat.decode(tokens[-1:] + chat.follow_up(tokens[-1], [result])))


@pytest.mark.parametrize(
    ("template", "sampled"),
    [
        ("qwen3_thinking_2507", "I guess 7"),
        ("glm4_7", "I guess 7"),
        ("gemma4", "<|channel>thought\nI guess 7.\n<channel|>"),
        ("gemma4", "<|channel>thought\nHm. </think> I guess 7"),
        ("gemma4_v2", "<|channel>thought\nI guess 7.\n<channel|>"),
        ("mistral_medium_3_5", "[THINK]I guess 7[/THINK]"),
        ("gptoss", "<|channel|>analysis<|message|>I guess 7<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_task_gets_any_thought_between_think_tags(under, template, sampled):
    chat, tool_format = under(template)
    reply = read(tool_format, chat.prompt(QUESTION), [*chat.encode(sampled), chat.stop_ids[0]], [])
    assert reply.tagged.startswith("<think>") and "I guess 7" in reply.thought
    assert strip_reasoning(reply.tagged) == reply.answer == ""


@pytest.mark.parametrize(
    ("template", "sampled"),
    [
        (GRANITE, '<tool_call>\n{"name": "find", "arguments": "{\\n  \\"count\\": 3\\n}"}\n</tool_call>'),
        ("qwen2_5", '<tool_call>{"arguments": {"count": 3}, "name": "find"}'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "find", "parameters": {"count": 3}}'),
        ("gptoss", '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"count":3}'),
        ("qwen3_5_nothink", "<tool_call><function=find><parameter=count>3</parameter></function></tool_call>"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_call_runs_in_a_spelling_that_models_use_and_templates_do_not(under, template, sampled):
    chat, tool_format = under(template)
    reply = read(tool_format, chat.prompt(QUESTION, TOOLS), chat.encode(sampled), TOOLS)
    assert reply.calls == [("find", {"count": 3})] and reply.text == ""


VERSIONS = {"enum": ["1.10", "2"]}
WORD_OR_NUMBER = {"oneOf": [{"type": "string", "const": "2"}, {"type": "number"}]}
DEFINITIONS = {"Version": VERSIONS, "Circle": {"anyOf": [{"$ref": "#/$defs/Circle"}, {"type": "string"}]}}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (VERSIONS, "1.10", "1.10"),
        (VERSIONS, "3", "3"),
        ({"const": "1.10"}, "1.10", "1.10"),
        ({"type": ["string", "null"]}, "1.10", "1.10"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"$ref": "#/$defs/Version"}, "1.10", "1.10"),
        ({"$ref": "#/$defs/Circle"}, "1.10", "1.10"),
        ({"$ref": "#/properties/other"}, "1.10", "1.10"),
        ({"$ref": "#/$defs/Missing"}, "1.10", 1.1),
        ({"allOf": [{"$ref": "#/$defs/Version"}]}, "1.10", "1.10"),
        ({"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]}, "1.10", "1.10"),
        ({"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]}, "null", None),
        ({"oneOf": [{"const": "1.10"}, {"const": "2"}]}, "1.10", "1.10"),
        (WORD_OR_NUMBER, "2", "2"),
        (WORD_OR_NUMBER, "3", 3),
        ({"enum": ["1.10", 2]}, "2", 2),
        ({"enum": [1.1, 2]}, "1.10", 1.1),
        ({"type": "array", "enum": ["a"], "items": {"type": "string"}}, '["a"]', ["a"]),
        (True, "1.10", 1.1),
        ({"type": "string", "anyOf": None, "oneOf": None, "allOf": None, "enum": None}, "1.10", "1.10"),
    ],
)
def test_an_argument_between_marks_gets_the_type_of_its_schema(schema, written, value):
    (syntax,) = guess_syntaxes("<call><name=look_up><key=word>tree</key><key=year>1908</key></call>")
    parameters = {"properties": {"version": schema, "other": {"type": "string"}}, "$defs": DEFINITIONS}
    parameters["allOf"] = [{"properties": None}]
    reply = f"<call><name=find><key=version>{written}</key></call>"
    calls, _ = syntax.read(reply, 0, [{"name": "find", "parameters": parameters}])
    assert calls == [("find", {"version": value})]


def test_a_hermes_call_is_malformed_where_the_template_writes_another_kind(under):
    chat, tool_format = under("qwen3_5_nothink")
    sampled = chat.encode('<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call>')
    assert read(tool_format, chat.prompt(QUESTION, TOOLS), sampled, TOOLS).calls == [MALFORMED]


def test_a_reply_that_repeats_a_broken_call_is_not_read_to_its_end(under):
    chat, tool_format = under("qwen2_5")
    assert read(tool_format, [], chat.encode("<tool_call>{" * 1000), TOOLS).calls == [MALFORMED] * MAX_MALFORMED


def test_a_written_reply_closes_the_thought_that_its_prompt_opens(under):
    chat, tool_format = under("qwen3_thinking_2507")
    prompt = chat.prompt(QUESTION)
    for written, thought in (("12", ""), ("<think>Hm.</think>12", "Hm.")):
        reply = read(tool_format, prompt, chat.scripted(written, prompt).tokens, [])
        assert (reply.thought, reply.text, reply.tagged.count("<think>")) == (thought, "12", 1)

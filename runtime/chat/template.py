"""Between chat messages and token ids, under the model's own template."""

import datetime
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import transformers

from runtime.adapters import base_and_revision, may_be_model
from runtime.chat.call_syntax import MARK
from runtime.chat.replies import END_THINK, ThoughtMarks
from utils.chat import Message, alternating
from utils.config import name_values
from utils.data import UnusableRow
from utils.episodes import Completion
from utils.errors import RunError, require
from utils.files import open_text
from utils.flags import ModelFlags
from utils.job import say

BREAK = "\ufdd0"  # a Unicode noncharacter; the tokenizer never sees across it
REPLY = "\ufdd1"  # stands for a reply while we look at what the template puts after it
RESERVED_CHARACTERS = re.compile(f"[\ud800-\udfff{BREAK}{REPLY}]")  # those two, and surrogates, which tokenizers refuse
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
ANY_RESULT = {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": REPLY}
# Some templates print today's date. A fixed one gives a run the same tokens on any day.
TEMPLATE_DATE = datetime.date(2024, 7, 26)
MAX_MARK_TOKENS = 32  # more than the mark that opens a thought has
END_OF_PREAMBLE = "{#- The lines above prompt as this model was trained. Its own template follows. #}\n"
MAX_TEXT_CHARS = 2_000_000  # that are tokenised at once; the tokenizer takes some hundred bytes for each


def _broken_up(special_token: re.Match[str]) -> str:
    text = special_token[0]
    return text[0] + BREAK + text[1:]


def _architecture(config: Any) -> dict[str, Any]:
    """The config without what only records how the model was saved."""
    stored_only = ("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures")
    return {name: value for name, value in config.to_dict().items() if name not in stored_only}


class TemplateRefusal(RunError):
    """The template raised on a conversation, as Llama's does on two tool calls in one turn."""


class ToolResult(str):
    """A user's message that wraps a tool's result, for a template that has no role for one."""

    HEAD, TAIL = "<tool_response>\n", "\n</tool_response>"


class Joined(str):
    """The texts of several messages, a line apart. Each keeps its own rule of escaping."""

    parts: list[str]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")  # without any, a pattern that never matches


def _calling(results: list[Message], argument: str) -> Message:
    """A reply that these results could answer."""
    calls = []
    for result in results:
        function = {"name": result["name"], "arguments": {"text": argument}}
        calls.append({"id": result["tool_call_id"], "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _without_preamble(template: Any) -> Any:
    """An export's template starts with what the run that made it did around the template. This run does its own."""
    if isinstance(template, dict):
        return {name: _without_preamble(text) for name, text in template.items()}
    return template and template.rpartition(END_OF_PREAMBLE)[2]


def load_chat(args: ModelFlags, revision: str | None = None) -> "Chat":
    """The model's, under the flags for its template."""
    path = Path(args.chat_template or "").expanduser()
    if not args.chat_template:
        chat = Chat(args.model, revision)
    elif path.is_file() or path.suffix == ".jinja":
        with open_text(path) as file:
            chat = Chat(args.model, revision, template=file.read(MAX_TEXT_CHARS))
    else:
        chat = Chat(args.model, revision)
        chat.prompt_as(Chat(str(path), flag="--chat-template"))
    chat.around_call = "\n" if args.tool_call_newlines else ""
    chat.set_template_kwargs(name_values(args.chat_template_kwargs, "--chat-template-kwargs"))
    if chat.template_kwargs:
        say(f"The chat template gets {chat.template_kwargs}")
    return chat


class Chat:
    """A model's tokenizer, config and stop tokens. Loads no weights."""

    around_call = ""  # on each side of a call's JSON, in the text format of tools

    def __init__(
        self, model: str, revision: str | None = None, template: str | None = None, flag: str = "--model"
    ) -> None:
        require(may_be_model(model), f"{flag} {model}: no such folder")
        self.model = model
        base, base_revision = base_and_revision(model, revision)
        has_tokenizer = base == model or (Path(model) / "tokenizer_config.json").exists()
        tokenizer, tokenizer_revision = (model, revision) if has_tokenizer else (base, base_revision)
        named = f"{flag} {model}" if base == model else f"{base}, the base of the LoRA adapter {model},"
        try:
            self.config = transformers.AutoConfig.from_pretrained(base, revision=base_revision)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(tokenizer, revision=tokenizer_revision)
        except (OSError, ValueError) as error:
            if "gated" in str(error).lower():
                raise RunError(f"{named} is gated: accept its terms on its Hub page, then `hf auth login`") from error
            raise RunError(f"{named} did not load: {error}") from error
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        self.special = _any_of([token.content for token in added_tokens if token.special])
        is_marker = re.compile(r"<.+>|\[.+\]").fullmatch  # such as Qwen3's </tool_response>, which is not special
        self.markers = _any_of([token.content for token in added_tokens if token.special or is_marker(token.content)])
        self.keeps_special_tokens = False
        self.embedded = getattr(self.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        self.tokenizer.chat_template = _without_preamble(template or self.tokenizer.chat_template)
        self.template_kwargs: dict[str, Any] = self.tokenizer.init_kwargs.get("chat_template_kwargs", {})
        self.stop_ids = self._find_stop_ids(base, base_revision)

    @property
    def stop_texts(self) -> list[str]:
        texts = [self.decode([token]) for token in self.stop_ids]
        return [text for text in texts if self.special.fullmatch(text)]

    def has_tokens_of(self, other: "Chat") -> bool:
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def prompt_as(self, other: "Chat") -> None:
        """Take another model's template with its settings, and stop where that model does too."""
        require(self.has_tokens_of(other), "--chat-template names a model with other tokens: give a Jinja file")
        self.tokenizer.chat_template, self.tokenizer.eos_token = (
            other.tokenizer.chat_template,
            other.tokenizer.eos_token,
        )
        self.template_kwargs = self.tokenizer.init_kwargs["chat_template_kwargs"] = other.template_kwargs
        self.stop_ids = sorted({*self.stop_ids, *other.stop_ids})
        for name, member in vars(Chat).items():
            if isinstance(member, functools.cached_property):  # it is of the earlier template
                vars(self).pop(name, None)

    def _find_stop_ids(self, model: str, revision: str | None) -> list[int]:
        stops = [self.tokenizer.eos_token_id]
        try:
            configured = transformers.GenerationConfig.from_pretrained(model, revision=revision).eos_token_id
        except OSError:  # the file is optional
            configured = None
        if isinstance(configured, list):
            stops += configured
        else:
            stops.append(configured)
        if self.tokenizer.chat_template:  # a base model's EOS may not be the template's end of turn
            for calls_tool in (False, True):
                stops += self.encode(self._marker_after_reply(calls_tool))
        return sorted({token for token in stops if token is not None})

    def _marker_after_reply(self, calls_tool: bool) -> str:
        """The template's end of turn. GLM's has none: there the marker of the next message ends a turn."""
        following = {"role": "tool" if calls_tool else "user", "content": "?"}
        for messages in ([following], []) if calls_tool else ([], [following]):
            try:
                if marker := self.special.match(self._after_reply(messages).lstrip()):
                    return marker[0]
            except TemplateRefusal:
                continue
        return ""

    def end_of_reply(self, calls_tool: bool = False) -> str:
        """The token that stops the sampler."""
        return self._marker_after_reply(calls_tool) or self.decode(self.stop_ids[:1])

    def set_template_kwargs(self, values: dict[str, Any]) -> None:
        """They are saved with the tokenizer, so that the next stage prompts the same way."""
        if values:
            self.template_kwargs = self.tokenizer.init_kwargs["chat_template_kwargs"] = self.template_kwargs | values

    def require_embedded(self, tokens: list[int]) -> None:
        if tokens and max(tokens) >= self.embedded:
            token = f"{self.decode([max(tokens)])!r} is token {max(tokens)}"
            raise RunError(f"{token}, and the model embeds only {self.embedded}: resize its embedding to its tokenizer")

    def is_like(self, other: "Chat") -> bool:
        """Whether the two models can take turns in one engine."""
        return (
            _architecture(self.config) == _architecture(other.config)
            and self.has_tokens_of(other)
            and self.tokenizer.chat_template == other.tokenizer.chat_template
        )

    def escape(self, value: Any) -> Any:
        """Keep text as text: a special token spelt out in data must not end a turn or open another."""
        if isinstance(value, Joined):
            return "\n".join(self.escape(value.parts))
        if isinstance(value, ToolResult):
            result = value.removeprefix(value.HEAD).removesuffix(value.TAIL)
            return value.HEAD + self._escape_result(result) + value.TAIL
        if isinstance(value, str):
            value = RESERVED_CHARACTERS.sub("\ufffd", value)
            return self.special.sub(_broken_up, value)
        if isinstance(value, dict):
            escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
            if value.get("role") == "tool" and isinstance(value.get("content"), str):
                escaped["content"] = self._escape_result(value["content"])
            return escaped
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def _escape_result(self, text: str) -> str:
        """A reply may hold markers such as <think>. What a tool returns comes from outside, and may hold none."""
        return self.markers.sub(_broken_up, RESERVED_CHARACTERS.sub("\ufffd", text))

    def render(self, escaped: list[Message], prompt: bool, **options: Any) -> str:
        advice = "give one with --chat-template, such as configs/chat_templates/plain.jinja"
        require(self.tokenizer.chat_template, f"the model has no chat template: {advice}")
        if len(escaped) > 1 and escaped[0]["role"] == "system" and not self._takes_system:
            system, first, *rest = escaped
            escaped = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._apply_template(escaped, prompt, self.template_kwargs | options)

    def _apply_template(self, escaped: list[Message], prompt: bool, options: dict[str, Any]) -> str:
        options = options | {"strftime_now": TEMPLATE_DATE.strftime}
        try:
            return self.tokenizer.apply_chat_template(escaped, tokenize=False, add_generation_prompt=prompt, **options)
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError) as error:
            raise TemplateRefusal(f"the model's chat template refuses the conversation: {error}") from error

    @functools.cached_property
    def _takes_system(self) -> bool:
        """Gemma 2's template refuses a system message, and others drop it. Its text then opens the user's."""
        try:
            return REPLY in self._apply_template([{"role": "system", "content": REPLY}, *alternating(["?"])], True, {})
        except TemplateRefusal:
            return False

    @functools.cached_property
    def thought_marks(self) -> ThoughtMarks:
        """What the template writes around a thought. Some write one only before a call."""
        question = alternating(["?"])
        thought = dict.fromkeys(REASONING_KEYS, REPLY)
        for reply in ({"role": "assistant", "content": "?"}, _calling([ANY_RESULT], "?")):
            try:
                prompt = self.render(question, prompt=True, enable_thinking=True)
                text = self.render([*question, reply | thought], prompt=False, enable_thinking=True)
                plain = self.render(alternating(["?", REPLY]), prompt=False, enable_thinking=True)
            except TemplateRefusal:
                continue
            before, _, after = text.partition(REPLY)
            closing = re.search(MARK, after)
            if not closing or closing[0] == END_THINK:
                continue
            if before.startswith(prompt) and before.removeprefix(prompt).strip():
                opening = before.removeprefix(prompt)
            else:  # the prompt itself ends with it
                opening = "".join(re.split(f"({MARK})", before)[-2:])
            before_text = plain.partition(REPLY)[0].removeprefix(prompt) if plain.startswith(prompt) else ""
            return ThoughtMarks(opening.strip(), closing[0], before_text.rpartition(closing[0])[2].strip())
        return self._marks_of_dropped_thoughts()

    def _marks_of_dropped_thoughts(self) -> ThoughtMarks:
        """Gemma 4's first template writes no thought, but cuts those of earlier replies out."""
        cut_at = re.findall(rf"""split\(['"]({MARK})""", str(self.tokenizer.chat_template))
        for opening, closing in itertools.permutations(dict.fromkeys(cut_at), 2):
            reply = {"role": "assistant", "content": f"{opening}{REPLY}{closing}"}
            if END_THINK not in cut_at and not self._shows_reply([reply, *alternating(["?"])]):
                return ThoughtMarks(opening, closing)
        return ThoughtMarks()

    def encode(self, rendered: str) -> list[int]:
        if len(rendered) > MAX_TEXT_CHARS:
            raise UnusableRow(f"a text is over {MAX_TEXT_CHARS:,} characters")
        pieces = self.tokenizer(rendered.split(BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        tokens = [token for piece in pieces for token in piece]
        self.require_embedded(tokens)
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def prompt(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> list[int]:
        return self.encode(self.render(self.escape(messages), prompt=True, tools=self.escape(tools)))

    def end_of_prompt(self, prompt: Sequence[int]) -> str:
        return self.decode(list(prompt[-MAX_MARK_TOKENS:]))

    def scripted(self, reply: str, prompt: Sequence[int] = ()) -> Completion:
        """A written reply in the place of one sampled after `prompt`, with the template's end of turn."""
        template_stops = [token for token in self.encode(self._after_reply([])) if token in self.stop_ids]
        end_of_turn = template_stops[0] if template_stops else self.stop_ids[0]
        text = self.thought_marks.after(self.end_of_prompt(prompt), self.escape(reply))
        tokens = [*self.encode(text), end_of_turn]
        return Completion(tokens, logprobs=[0.0] * len(tokens), finished=True)

    def follow_up(self, last_token: int, messages: list[Message]) -> list[int]:
        """The ids between a sampled reply and the next one. The history is not rendered again, so it cannot drift."""
        if not messages:
            return []
        tokens = self.encode(self._after_reply(self.escape(messages)))
        if tokens[0] == last_token:  # the model ended the turn itself
            return tokens[1:]
        ended_otherwise = self.decode([last_token]) in self.stop_texts and self.special.fullmatch(
            self.decode(tokens[:1])
        )
        if ended_otherwise and self._after_reply([]).strip():  # such as gpt-oss's <|return|> in the place of <|end|>
            return tokens[1:]
        return tokens

    def _after_reply(self, escaped: list[Message]) -> str:
        """What the template writes after a reply: its end of turn, then any messages and the next reply's header."""
        if escaped and escaped[0]["role"] == "tool" and self.results_need_calls:
            return self._after_calls(escaped)
        text = self.render(alternating(["?", REPLY]) + escaped, prompt=bool(escaped))
        _, _, after_reply = text.partition(REPLY)
        return after_reply

    @functools.cached_property
    def results_need_calls(self) -> bool:
        """gpt-oss's template refuses a result that follows no call, and Gemma 4's drops it."""
        shown_after_text = self._shows_reply([{"role": "assistant", "content": "?"}, ANY_RESULT])
        return not shown_after_text and self._shows_reply([_calling([ANY_RESULT], "?"), ANY_RESULT])

    def _shows_reply(self, messages: list[Message]) -> bool:
        try:
            return REPLY in self.render(alternating(["?"]) + messages, prompt=True)
        except TemplateRefusal:
            return False

    def _after_calls(self, escaped: list[Message]) -> str:
        """The same after a reply with calls, whose end of turn is the last special token that is written for it."""
        escaped = [ANY_RESULT | one if one["role"] == "tool" else one for one in escaped]
        history = [*alternating(["?"]), _calling([one for one in escaped if one["role"] == "tool"], REPLY)]
        unanswered = self.render(history, prompt=False).rpartition(REPLY)[2]
        answered = self.render(history + escaped, prompt=True).rpartition(REPLY)[2]
        end_of_turn = max((token.start() for token in self.special.finditer(unanswered)), default=len(unanswered))
        return answered[end_of_turn:]

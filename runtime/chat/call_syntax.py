"""How a call is written, as learnt from one that the model's template wrote. No family is known by name."""

import ast
import contextlib
import functools
import json
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Schema = dict[str, Any]
MARK = r"<[^<>]+>|\[[/A-Z_]+\]"  # such as <tool_call> or [THINK]
NAME = r"[\w.-]+"
JSON_DECODER = json.JSONDecoder(strict=False)  # models write line breaks into strings
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
JSON_TYPES = {str: "string", type(None): "null"}


class Call(NamedTuple):
    name: str | None  # None where the call is malformed
    arguments: Any


MALFORMED = Call(None, None)
PROBE_CALL = Call("look_up", {"word": "tree", "year": 1908})
# Given a text and a position in it: the calls that stand there, and where they end. It may raise ValueError.
BodyReader = Callable[[str, int, list[Schema]], tuple[list[Call], int]]


def _loosely(text: str) -> str:
    """A pattern for the text, with any white space around its marks and words."""
    pieces = re.split(rf"({MARK})|\s+", text)
    return r"\s*".join(re.escape(piece) for piece in pieces if piece)


def _match(pattern: str, text: str, position: int) -> re.Match[str]:
    match = re.compile(pattern, re.DOTALL).match(text, position)
    if not match:
        raise ValueError("the call is malformed")
    return match


def _through_first_mark(text: str) -> tuple[str, str]:
    mark = re.search(MARK, text)
    end = mark.end() if mark else len(text)
    return text[:end], text[end:]


class CallSyntax:
    """An opening, a body and a closing. Of two nested marks, the outer one may hold several calls."""

    def __init__(self, opening: str, read_body: BodyReader, closing: str) -> None:
        outer, inner = _through_first_mark(opening.strip())
        self.start = _loosely(outer)  # what begins so is a call, sound or malformed
        self.opening = _loosely(opening)
        if inner.lstrip().startswith("<"):
            self.start += f"|{_loosely(inner)}"
            self.opening += f"|{_loosely(inner)}"
        self.read_body = read_body
        inner, outer = _through_first_mark(closing)
        self.closing = _loosely(inner)
        if outer.strip():
            self.closing += rf"(?:\s*{_loosely(outer)})?"

    def read(self, text: str, position: int, schemas: list[Schema]) -> tuple[list[Call], int]:
        """The body is read before its closing is looked for, so an argument may hold any mark."""
        body_start = _match(rf"(?:{self.opening})\s*", text, position).end()
        calls, body_end = self.read_body(text, body_start, schemas)
        return calls, _match(rf"\s*(?:{self.closing}|(?={self.start})|\Z)", text, body_end).end()


def json_call(value: Any) -> Call:
    """Arguments may be JSON text, as in OpenAI's API. Granite often writes them so."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return MALFORMED
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = JSON_DECODER.decode(arguments)
    return Call(value["name"], arguments)


def _read_json(text: str, position: int, schemas: list[Schema]) -> tuple[list[Call], int]:
    """{"name": ..., "arguments": ...}, or a list of such."""
    value, end = JSON_DECODER.raw_decode(text, position)
    return [json_call(item) for item in (value if isinstance(value, list) else [value])], end


HERMES = CallSyntax("<tool_call>", _read_json, "</tool_call>")


def _json_syntax(written: str) -> Iterator[CallSyntax]:
    """The whole call is JSON, as in Llama's replies."""
    for bracket in re.finditer(r"[\[{]", written):
        try:
            _, end = _read_json(written, bracket.start(), [])
        except ValueError:
            continue
        syntax = CallSyntax(written[: bracket.start()], _read_json, written[end:])
        if not syntax.start:  # only its keys tell such a call from an answer in JSON
            syntax.start = r'\{(?=[^{}]*"name"[^{}]*"(?:arguments|parameters)")'
        yield syntax


def _object_syntax(opening: str, after_name: str) -> Iterator[CallSyntax]:
    """A name and then an object, as in Mistral's and gpt-oss's replies. Gemma 4 has a mark for quotes."""
    probe = re.fullmatch(r"[^{]*\{\W*word\W*?: ?(.+)tree.+1908\}(.*)", after_name, re.DOTALL)
    if not probe:
        return
    quote, closing = re.escape(probe[1]), probe[2]

    def read_body(text: str, position: int, schemas: list[Schema]) -> tuple[list[Call], int]:
        # Up to the brace anything may stand: gpt-oss orders its header in several ways.
        name = _match(rf"({NAME})(?:(?!{syntax.start})[^{{])*", text, position)
        if probe[1] == '"':
            arguments, end = JSON_DECODER.raw_decode(text, name.end())
        else:
            body = _match(rf"(?>{quote}.*?{quote}|(?!{syntax.closing}).)*", text, name.end())
            arguments, end = json.loads(_with_json_quotes(body[0], quote)), body.end()
        return [Call(name[1], arguments)], end

    syntax = CallSyntax(opening, read_body, closing)
    yield syntax


def _with_json_quotes(body: str, quote: str) -> str:
    def as_json(piece: re.Match[str]) -> str:
        if piece["constant"]:
            return PYTHON_CONSTANTS[piece["constant"]]
        return json.dumps(piece["key"] or piece["text"])

    pieces = rf"{quote}(?P<text>.*?){quote}|(?P<key>\w[\w .-]*)(?=:)|(?P<constant>True|False|None)"
    return re.sub(pieces, as_json, body, flags=re.DOTALL)


def _tagged_syntax(opening: str, after_name: str) -> Iterator[CallSyntax]:
    """A name and then each argument between marks, as in Qwen3.5's, GLM's and DeepSeek's replies."""
    probe = re.fullmatch(r"(.*?)word(.+?)(\s*)tree(\s*)(.+?)year(.+?)\s*1908\s*(.+)", after_name, re.DOTALL)
    if not probe:
        return
    before_first_key, before_text, space_before, space_after, between, before_number, after_last = probe.groups()
    after_value, before_key = _through_first_mark(between)
    after_name = before_first_key.removesuffix(before_key.lstrip())
    syntax_of_key = rf"\s*{_loosely(before_key)}({NAME}?)\s*(?:{_loosely(before_text)}|{_loosely(before_number)})"
    # A value keeps its own white space, and ends only where another key or the closing follows.
    syntax_of_value = rf"(?:{space_before})?(.*?)(?:{space_after})?{_loosely(after_value)}"

    def read_body(text: str, position: int, schemas: list[Schema]) -> tuple[list[Call], int]:
        name = _match(rf"({NAME})\s*{_loosely(after_name)}", text, position)
        argument = rf"{syntax_of_key}{syntax_of_value}(?=\s*(?:{_loosely(before_key)}|{syntax.closing}))"
        arguments, position = {}, name.end()
        while not re.compile(rf"\s*{syntax.closing}").match(text, position):
            pair = _match(argument, text, position)
            arguments[pair[1]] = _typed(pair[2], _parameter(schemas, name[1], pair[1]))
            position = pair.end()
        return [Call(name[1], arguments)], position

    syntax = CallSyntax(opening, read_body, after_last.removeprefix(after_value))
    yield syntax


def _with_parts(schema: Any, root: Schema) -> list[Schema]:
    """A schema, and all that it refers to or is combined from. References may go round in a circle."""
    found, waiting = [], [schema]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict) or part in found:
            continue
        found.append(part)
        for combination in ("anyOf", "oneOf", "allOf"):
            waiting += part.get(combination) or []
        with contextlib.suppress(LookupError, TypeError):  # it has no reference, or one that leads nowhere
            waiting.append(functools.reduce(operator.getitem, part["$ref"].split("/")[1:], root))
    return found


def _parameter(schemas: list[Schema], tool: str, key: str) -> list[Schema]:
    """Each schema that describes the argument."""
    functions = [schema.get("function", schema) for schema in schemas]
    root = next((function.get("parameters") for function in functions if function.get("name") == tool), None) or {}
    own = [(part.get("properties") or {}).get(key) for part in _with_parts(root, root)]
    return _with_parts({"anyOf": own if any(own) else [root.get("additionalProperties")]}, root)


def _typed(text: str, parameter: list[Schema]) -> Any:
    """Between marks, only the schema tells the text 12 from the number."""
    types: set[str] = set()
    fits_as_text = False
    for part in parameter:
        values = [part["const"]] if "const" in part else part.get("enum") or []
        declared = part.get("type") or [JSON_TYPES.get(type(value), "other") for value in values]
        own_types = [declared] if isinstance(declared, str) else declared
        types.update(own_types, ["null"] if part.get("nullable") else [])
        fits_as_text |= "string" in own_types and (not values or text in values)
    if "null" in types and text in ("null", "None"):
        return None
    if fits_as_text or types - {"null"} == {"string"}:
        return text
    with contextlib.suppress(ValueError):
        return JSON_DECODER.decode(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text)))  # some templates print values as Python does
    return text


def guess_syntaxes(written: str) -> Iterator[CallSyntax]:
    """From `PROBE_CALL` as a template wrote it. A guess counts only if it reads that call back."""
    yield from _json_syntax(written)
    opening, _, after_name = written.partition(str(PROBE_CALL.name))
    if opening.strip():
        yield from _object_syntax(opening, after_name)
        yield from _tagged_syntax(opening, after_name)

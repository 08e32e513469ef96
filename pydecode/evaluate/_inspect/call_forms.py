"""The forms in which models write tool calls, and a reader for each.

A reader takes a reply with its special tokens written out. It never raises: a call that cannot be
read carries its error, which the model is then told.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydecode._inputs.limits import check_text

Schema = Mapping[str, Any]
Parameters = Mapping[str, Schema]  # by each tool's name, the schema of its arguments

UNKNOWN_NAME = "unknown"
_MAX_QUOTED = 1000  # characters of a malformed call
# Models often leave the line breaks in a string as they are.
_JSON = json.JSONDecoder(strict=False)
_NAME_KEY = re.compile(r'"name"\s*:\s*"([\w.-]+)"')
_ARGUMENTS_KEY = re.compile(r'"(?:parameters|arguments)"\s*:')
_XML_FUNCTION = re.compile(r"\s*<function=([^>\s]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_XML_END = re.compile(r"\s*</function>")
_MISTRAL_NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_GLM_NAME = re.compile(r"\s*([\w.-]+)")
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL
)
_GEMMA_NAME = re.compile(r"\s*call:([\w.-]+)")
_GEMMA_PIECE = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<word>[^\s{}\[\],:<]+)(?P<colon>:)?|[\s{}\[\],:]', re.DOTALL
)
# The recipient stands before or after the channel, and a format may follow.
_HARMONY_HEADER = re.compile(
    r"to=functions\.([\w.-]+)(?:<\|channel\|>|<\|constrain\|>|[\w ]){0,40}<\|message\|>"
)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class WrittenCall(NamedTuple):
    """A tool call that a model wrote. One with an `error` has no arguments."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None


class ReadReply(NamedTuple):
    """A reply's tool calls, and the text beside them."""

    text: str
    calls: list[WrittenCall]


Reader = Callable[[str, Parameters], ReadReply]
# Reads the calls that begin at a position, and says where they end. Raises a ValueError.
_BodyReader = Callable[[str, int, Parameters], tuple[list[WrittenCall], int]]


def read_hermes(reply: str, tools: Parameters) -> ReadReply:
    """Read ``<tool_call>{"name": ..., "arguments": ...}</tool_call>``, as Qwen 2.5 and 3 write."""
    return _read_marked(reply, tools, "<tool_call>", "</tool_call>", _json_body)


def read_xml(reply: str, tools: Parameters) -> ReadReply:
    """Read ``<tool_call><function=NAME><parameter=KEY>...``, as Qwen 3.5 writes."""
    return _read_marked(reply, tools, "<tool_call>", "</tool_call>", _xml_body)


def read_mistral(reply: str, tools: Parameters) -> ReadReply:
    """Read ``[TOOL_CALLS]NAME[ARGS]{...}``, or the older ``[TOOL_CALLS][{"name": ...}]``."""
    return _read_marked(reply, tools, "[TOOL_CALLS]", None, _mistral_body)


def read_bare_json(reply: str, tools: Parameters) -> ReadReply:
    """Read ``{"name": ..., "parameters": ...}`` at the start of a reply, as Llama 3 writes."""
    rest = reply.lstrip().removeprefix("<|python_tag|>").lstrip()
    calls: list[WrittenCall] = []
    while _begins_with_call(rest, tools):
        try:
            new_calls, end = _json_body(rest, 0, tools)
        except ValueError as error:
            return ReadReply("", [*calls, malformed(rest, error)])
        calls += new_calls
        rest = rest[end:].lstrip().removeprefix(";").lstrip()
    return ReadReply(rest if calls else reply, calls)


def read_glm(reply: str, tools: Parameters) -> ReadReply:
    """Read ``<tool_call>NAME<arg_key>KEY</arg_key><arg_value>...``, as GLM writes."""
    return _read_marked(reply, tools, "<tool_call>", "</tool_call>", _glm_body)


def read_gemma(reply: str, tools: Parameters) -> ReadReply:
    """Read ``<|tool_call>call:NAME{KEY:VALUE}<tool_call|>``, as Gemma 4 writes."""
    return _read_marked(reply, tools, "<|tool_call>", "<tool_call|>", _gemma_body)


def read_lfm(reply: str, tools: Parameters) -> ReadReply:
    """Read ``<|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>``, as LFM2 writes."""
    return _read_marked(reply, tools, "<|tool_call_start|>", "<|tool_call_end|>", _python_body)


def read_harmony(text: str, _tools: Parameters) -> ReadReply:
    """Read ``to=functions.NAME<|channel|>commentary<|message|>{...}``, as gpt-oss writes.

    A call is on a channel of its own, so this takes the whole text, and gives none of it back.
    """
    header = _HARMONY_HEADER.search(text)
    if header is None:
        return ReadReply(text, [])
    try:
        arguments, _ = _json_at(text, header.end())
        call = call_of({"name": header[1], "arguments": arguments})
    except ValueError as error:
        call = malformed(text[header.end() :], error)._replace(name=header[1])
    return ReadReply("", [call])


READERS: Sequence[Reader] = (
    *(read_hermes, read_xml, read_mistral, read_bare_json),
    *(read_glm, read_gemma, read_lfm, read_harmony),
)


def call_of(value: object) -> WrittenCall:
    """Return the call that some JSON data stands for, or raise a ValueError."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('it must be a JSON object with "name" and "arguments"')
    keys = [key for key in ("arguments", "parameters") if key in value]
    if not keys and value.keys() - {"name", "id", "type"}:
        raise ValueError('its arguments must be in an object under "arguments"')
    arguments = value[keys[0]] if keys else {}
    if isinstance(arguments, str):  # as in OpenAI's API
        arguments, _ = _json_at(arguments, 0)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be a JSON object")
    check_text("the call", [value["name"], arguments])  # as it goes into the next prompt
    return WrittenCall(value["name"], arguments)


def malformed(text: str, cause: object) -> WrittenCall:
    """Return a call that could not be read, under its name if that shows."""
    name = _XML_FUNCTION.search(text) or _MISTRAL_NAME.match(text) or _GEMMA_NAME.match(text)
    name = name or _NAME_KEY.search(text)
    quoted = text.strip()[:_MAX_QUOTED]
    message = f"This tool call could not be read: {str(cause).rstrip('.')}.\n\n{quoted}"
    return WrittenCall(name[1] if name else UNKNOWN_NAME, {}, message)


def _read_marked(
    reply: str, tools: Parameters, opening: str, closing: str | None, read_body: _BodyReader
) -> ReadReply:
    """Go from one opening marker to the next. A marker within a call's arguments is no marker."""
    texts = []
    calls: list[WrittenCall] = []
    position = 0
    while (start := reply.find(opening, position)) >= 0:
        texts.append(reply[position:start])
        body = start + len(opening)
        try:
            new_calls, position = read_body(reply, body, tools)
        except ValueError as error:
            ends = [reply.find(marker, body) for marker in (opening, closing) if marker]
            position = min((end for end in ends if end >= 0), default=len(reply))
            new_calls = [malformed(reply[body:position], error)]
        calls += new_calls
        if closing is not None and reply.startswith(closing, _after_spaces(reply, position)):
            position = _after_spaces(reply, position) + len(closing)
    if not calls:
        return ReadReply(reply, [])
    texts.append(reply[position:])
    return ReadReply("\n".join(text.strip() for text in texts if text.strip()), calls)


def _json_body(text: str, position: int, _tools: Parameters) -> tuple[list[WrittenCall], int]:
    value, end = _json_at(text, position)
    values = value if isinstance(value, list) and value else [value]
    return [call_of(item) for item in values], end


def _mistral_body(text: str, position: int, tools: Parameters) -> tuple[list[WrittenCall], int]:
    name = _MISTRAL_NAME.match(text, position)
    if name is None:
        return _json_body(text, position, tools)
    arguments, end = _json_at(text, name.end())
    return [call_of({"name": name[1], "arguments": arguments})], end


def _xml_body(text: str, position: int, tools: Parameters) -> tuple[list[WrittenCall], int]:
    function = _XML_FUNCTION.match(text, position)
    if function is None:
        raise ValueError("it must begin with <function=NAME>")
    call, position = _tagged_call(function, _XML_PARAMETER, tools)
    end = _XML_END.match(text, position)
    if end is None:
        raise ValueError("each argument needs </parameter>, and the call needs </function>")
    return [call], end.end()


def _glm_body(text: str, position: int, tools: Parameters) -> tuple[list[WrittenCall], int]:
    name = _GLM_NAME.match(text, position)
    if name is None:
        raise ValueError("it must begin with the tool's name")
    call, position = _tagged_call(name, _GLM_ARGUMENT, tools)
    if not text.startswith("</tool_call>", _after_spaces(text, position)):
        raise ValueError("each argument needs <arg_key> and <arg_value>, then comes </tool_call>")
    return [call], position


def _tagged_call(
    name: re.Match[str], argument_pattern: re.Pattern[str], tools: Parameters
) -> tuple[WrittenCall, int]:
    """Read the keys and unquoted values that follow a tool's name, and say where they end."""
    schemas = tools.get(name[1], {}).get("properties", {})
    arguments = {}
    position = name.end()
    while argument := argument_pattern.match(name.string, position):
        key, value = argument.groups()
        arguments[key] = _typed(value, schemas.get(key, {}))
        position = argument.end()
    return call_of({"name": name[1], "arguments": arguments}), position


def _gemma_body(text: str, position: int, _tools: Parameters) -> tuple[list[WrittenCall], int]:
    """Gemma's arguments are JSON, but with bare keys and with a token for the quotation mark."""
    name = _GEMMA_NAME.match(text, position)
    if name is None:
        raise ValueError("it must begin with call:NAME")
    as_json = []
    position = name.end()
    while piece := _GEMMA_PIECE.match(text, position):
        if piece["text"] is not None:
            as_json.append(json.dumps(piece["text"]))
        elif piece["colon"]:
            as_json.append(json.dumps(piece["word"].strip('"')) + ":")
        elif piece["word"] in _PYTHON_CONSTANTS:
            as_json.append(json.dumps(_PYTHON_CONSTANTS[piece["word"]]))
        else:
            as_json.append(piece[0])
        position = piece.end()
    arguments, _ = _json_at("".join(as_json), 0)
    return [call_of({"name": name[1], "arguments": arguments})], position


def _python_body(text: str, position: int, _tools: Parameters) -> tuple[list[WrittenCall], int]:
    """Read a list of calls in the syntax of Python. Nothing in it is run."""
    end = text.find("<|tool_call_end|>", position)
    end = len(text) if end < 0 else end
    try:
        tree = ast.parse(text[position:end].strip(), mode="eval").body
        nodes = tree.elts if isinstance(tree, ast.List) and tree.elts else [tree]
        return [_python_call(node) for node in nodes], end
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("it is no list of calls in the syntax of Python") from None


def _python_call(node: ast.expr) -> WrittenCall:
    if not isinstance(node, ast.Call) or node.args or any(not key.arg for key in node.keywords):
        raise ValueError("it must be NAME(KEY=VALUE, ...)")
    arguments = {keyword.arg: _python_value(keyword.value) for keyword in node.keywords}
    return call_of({"name": ast.unparse(node.func), "arguments": arguments})


def _python_value(node: ast.expr | None) -> object:
    """Return the JSON data that an expression spells, with the constants of Python or of JSON."""
    if isinstance(node, ast.List | ast.Tuple):
        return [_python_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(_python_value(key)): _python_value(value) for key, value in pairs}
    if isinstance(node, ast.Name) and node.id in _JSON_CONSTANTS:
        return _JSON_CONSTANTS[node.id]
    if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float | None):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        number = _python_value(node.operand)
        if isinstance(number, int | float):
            return -number
    raise ValueError("each argument must be a plain value")


def _typed(text: str, schema: Schema) -> object:
    """Return an argument that was written without quotes, in a type that its schema takes."""
    types = _types(schema)
    if "null" in types and text.strip() in ("null", "None"):
        return None
    if "string" in types:
        return text
    if text.strip() in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text.strip()]
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text  # Inspect tells the model if that does not fit


def _types(schema: Schema) -> set[str]:
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        types |= _types(branch)
    if any(isinstance(value, str) for value in schema.get("enum", ())):
        types.add("string")
    return types


def _begins_with_call(text: str, tools: Parameters) -> bool:
    """Tell a call from an answer in JSON, which may have a name too."""
    name = _NAME_KEY.search(text)
    if not text.startswith("{") or name is None:
        return False
    try:
        value, _ = _json_at(text, 0)
    except ValueError:
        return name[1] in tools or _ARGUMENTS_KEY.search(text) is not None
    if not isinstance(value.get("name"), str):
        return False
    return value["name"] in tools or "parameters" in value or "arguments" in value


def _json_at(text: str, position: int) -> tuple[Any, int]:
    """Return the JSON value that begins at a position, and where it ends."""
    try:
        return _JSON.raw_decode(text, _after_spaces(text, position))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _after_spaces(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position

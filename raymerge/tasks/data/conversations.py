"""Rows in the usual forms of chat data, as a prompt and the reference answer to it."""

import json
from typing import Any, Literal

from raymerge.config.tasks import Columns
from raymerge.errors import RaymergeError, choices_hint
from raymerge.tasks.data.formats.literals import parse_literal
from raymerge.tasks.data.preferences import CHOSEN, PAIR, preferred_column, with_implicit_prompt
from raymerge.tasks.data.row import Conversation, Row

Form = Literal["plain", "turns", "alpaca"]
Message = dict[str, Any]
#: The cell that marks a row whose answer is a list of tool calls, as JSON.
CALLS_TOOLS = " calls tools"
#: The cell with the reasoning that a row keeps apart from its answer.
REASONING = " reasoning"
#: A table's header has one of these, if not the task's `prompt` or `messages` column.
OTHER_KEY_COLUMNS = ("conversations", "instruction", CHOSEN)
SYSTEM_ROLES = ("system", "developer")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
# Alpaca's and Dolly's columns for what an instruction is about.
_INPUT_COLUMNS = ("input", "context")
# The names under which chat templates and servers have a turn's reasoning.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_ROLES = {
    **{role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    "human": "user",
}


def form_of(row: Row, columns: Columns) -> Form:
    if _turn_columns(row, columns) or _reply_column(row, columns):
        return "turns"
    is_alpaca = _history(row) if row.has(columns.prompt) else row.has("instruction")
    return "alpaca" if is_alpaca else "plain"


def as_exchange(row: Row, columns: Columns) -> Row:
    """Return the row with its prompt and its answer under the task's columns for those."""
    sources, side = _turn_columns(row, columns), preferred_column(row, columns)
    turns = [turn for column in sources for turn in _turns(row, column)]
    if turns and turns[-1]["role"] == "assistant" and side and side != columns.answer:
        # Its turns have their own answer, and the task hasn't asked for the pair's.
        return _with_turns(row.with_cells({}, [*sources, *PAIR]), turns, columns)
    reply = _reply_column(row, columns)
    row = row.with_cells({}, [*sources, *(PAIR if side else ()), *filter(None, [reply])])
    if side and not reply:
        row = row.with_cells({columns.answer: row.cell(side)})
    if form_of(row, columns) == "plain":
        if side and not row.holds(columns.prompt):
            return with_implicit_prompt(row, side, columns)
        return row.with_aliases({columns.answer: ("completion",)})
    replies = _turns(row, reply) if reply and reply not in sources else []
    if not sources:
        parts = [columns.prompt] if row.has(columns.prompt) else ["instruction", *_INPUT_COLUMNS]
        turns = [{"role": "user", "content": "\n\n".join(filter(None, map(row.get, parts)))}]
        row = row.with_cells({}, parts)
        row = row.with_aliases({columns.answer: ("output", "response", "completion")})
    roles = [turn["role"] for turn in replies]
    if "user" in roles and (roles[0] != "assistant" or not sources):
        # The reply's column has the whole conversation, as where TRL's prompt is implicit.
        turns = []
    return _with_turns(row, [*turns, *replies], columns)


def transcript(turns: list[Message]) -> str:
    """Return a conversation as one text, which for a single turn is its content."""
    lines = (f"{turn['role']}: {_text(turn)}" for turn in turns)
    return "\n\n".join(lines) if turns[1:] else str(turns[0]["content"])


def _history(row: Row) -> list[Message]:
    """Read LLaMA-Factory's earlier turns, which are pairs of a question and its answer."""
    if not row.has("history") or not isinstance(listed := row.structure("history"), list):
        return []
    if all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in listed):
        return _turns(row, "history")
    if not any(isinstance(pair, list | tuple) for pair in listed):
        return []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in listed):
        raise RaymergeError(
            f'{row.place}: \'history\' isn\'t a list of pairs. Write [["question", "answer"], …].'
        )
    return [
        _message({"role": role, "content": text}, row.place)
        for pair in listed
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _turn_columns(row: Row, columns: Columns) -> list[str]:
    if _lists_turns(row, columns.prompt):
        return [columns.prompt, *filter(row.has, ["completion"])]
    # A row with a prompt and an answer of its own may list its turns as well.
    is_whole = row.has(columns.prompt) and row.has(columns.answer)
    names = () if is_whole else (columns.messages, "conversations", "conversation")
    return [name for name in names if row.has(name)][:1]


def _reply_column(row: Row, columns: Columns) -> str | None:
    """Name the column that has the answer as turns, or as one turn, and not as text."""
    column = preferred_column(row, columns) or columns.answer
    column = column if row.holds(column) else "completion"
    cell = row.cell(column)
    cell = parse_literal(cell) if isinstance(cell, str) else cell
    turns = cell if isinstance(cell, list) else [cell]
    last = turns[-1] if turns and isinstance(turns[-1], dict) else {}
    is_reply = _ROLES.get(str(last.get("role") or last.get("from")).lower()) == "assistant"
    return column if is_reply and last.keys() & {"content", "value", "tool_calls"} else None


def _lists_turns(row: Row, column: str) -> bool:
    cell = row.cell(column)
    if not isinstance(cell, list | str) or not cell or (isinstance(cell, str) and cell[0] != "["):
        return False
    listed = row.structure(column)
    return isinstance(listed, list) and all(isinstance(x, dict) and "role" in x for x in listed)


def _turns(row: Row, column: str) -> list[Message]:
    listed = row.without_padding(column).structure(column)
    if isinstance(listed, dict) and listed.keys() & {"role", "from"}:
        listed = [listed]
    elif column == "completion" and not _lists_turns(row, column):
        return [{"role": "assistant", "content": row.require(column)}]
    if not isinstance(listed, list) or not all(isinstance(turn, dict) for turn in listed):
        raise RaymergeError(
            f"{row.place}: '{column}' isn't a list of turns. "
            'Write [{"role": "user", "content": "…"}, …].'
        )
    return [_message(turn, f"{row.place}, turn {at}") for at, turn in enumerate(listed, 1)]


def _message(turn: Message, place: str) -> Message:
    # A file that was made from a table gives every turn the keys that any turn has.
    given = {key: value for key, value in turn.items() if value is not None}
    role = str(given.pop("role", None) or given.pop("from", "")).strip().lower()
    if role not in _ROLES:
        hint = choices_hint(role, dict.fromkeys(_ROLES.values()))
        raise RaymergeError(f"{place}: there is no role '{role:.40}'. {hint}")
    content = given.pop("content", given.pop("value", ""))
    if isinstance(content, list):
        thoughts = [x for x in content if isinstance(x, dict) and x.get("type") in _REASONING_PARTS]
        content = _joined([part for part in content if part not in thoughts], place)
        if reasoning := "".join(_thought(part, place) for part in thoughts):
            given = dict.fromkeys(_REASONING_KEYS, reasoning) | given
    content = Row(place, {"content": content}).get("content") or ""
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if role == "function_call":
        calls, content = content, ""
    message = given | {"role": _ROLES[role], "content": content}
    return message | {"tool_calls": _calls(calls, place)} if calls else message


def _joined(parts: list[Any], place: str) -> str:
    if not all(isinstance(part, dict) and part.get("text") is not None for part in parts):
        raise RaymergeError(f"{place}: it has a part that isn't text. Remove the row.")
    return "".join(part["text"] for part in parts)


def _thought(part: Message, place: str) -> str:
    held = next(filter(None, map(part.get, (*_REASONING_KEYS, "text"))), "")
    # Mistral's has parts of its own.
    return _joined(held, place) if isinstance(held, list) else str(held)


def _calls(given: Any, place: str) -> list[Message]:
    """Return tool calls as chat templates take them, with their arguments as objects."""

    def parsed(value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    try:
        listed = calls if isinstance(calls := parsed(given), list) else [calls]
        return [
            ({"id": call["id"]} if call.get("id") else {})
            | {"type": "function", "function": {"name": x["name"], "arguments": arguments}}
            for call in listed
            for x in [call.get("function") or call]
            for arguments in [parsed(x.get("arguments") or {})]
        ]
    except (ValueError, KeyError, AttributeError):
        raise RaymergeError(
            f"{place}: a tool call needs a `name`, and `arguments` as JSON. Correct it."
        ) from None


def _with_turns(row: Row, turns: list[Message], columns: Columns) -> Row:
    used = ["tools"]
    # A row that lists its earlier turns has its history among them.
    if sum(turn["role"] == "user" for turn in turns) == 1 and (history := _history(row)):
        start = int(turns[0]["role"] in SYSTEM_ROLES)
        turns, used = [*turns[:start], *history, *turns[start:]], [*used, "history"]
    for column in _SYSTEM_COLUMNS:
        if turns and (system := row.get(column)):
            if turns[0]["role"] != "system":
                turns = [{"role": "system", "content": system}, *turns]
            used += [column] if turns[0]["content"] == system else []
    answered = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    # A row that ends with a question has no reference among its turns.
    is_open = not answered or (turns[-1]["role"] != "assistant" and row.has(columns.answer))
    asked, cells = turns if is_open else turns[: answered[-1]], dict[str, Any]()
    if not any(turn["role"] == "user" and turn["content"] for turn in asked):
        raise RaymergeError(f"{row.place}: no user's turn precedes the answer. Add one.")
    if not is_open:
        last = turns[answered[-1]]
        cells = {columns.answer: _text(last), CALLS_TOOLS: "tool_calls" in last}
        cells[REASONING] = next(
            (x for x in map(last.get, _REASONING_KEYS) if isinstance(x, str)), None
        )
    prompt = Conversation(transcript(asked))
    prompt.messages, prompt.tools = asked, _tools(row)
    return row.with_cells(cells | {columns.prompt: prompt}, used)


def _tools(row: Row) -> list[Any] | None:
    if not row.has("tools"):
        return None
    if not isinstance(tools := row.without_padding("tools").structure("tools"), list):
        raise RaymergeError(f"{row.place}: 'tools' isn't a list. Write one, as JSON.")
    return tools or None


def _text(turn: Message) -> str:
    if calls := turn.get("tool_calls"):
        return json.dumps([call["function"] for call in calls], ensure_ascii=False)
    return str(turn["content"])

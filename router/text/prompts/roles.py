"""Rearranges messages for templates that take only some roles, or only some orders of them."""

from router.text.prompts.messages import Json
from router.text.prompts.template import Template


def recast(messages: list[Json], old: str, new: str) -> list[Json]:
    return [message | {"role": new} if message["role"] == old else message for message in messages]


def place_instructions(messages: list[Json], template: Template) -> list[Json]:
    """Those at the start become one system message. A later one stays where it is, as the user's."""
    messages = recast(messages, "developer", "system")
    count = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    leading = messages[:count]
    later = messages[count:]
    if leading and not template.keeps_second_system:
        leading = [_merge(leading)]
    if not template.keeps_system:
        leading = recast(leading, "system", "user")
    if not template.keeps_later_system:
        later = recast(later, "system", "user")
    return leading + later


def alternate(messages: list[Json]) -> list[Json]:
    """Makes user and assistant take turns, the user first. Such templates do not count calls and their results.

    Neighbours of one role are merged. Where a call stands between them, an empty message of the other role is added.
    """
    arranged: list[Json] = []
    due = "user"
    for message in messages:
        role = message["role"]
        if role not in ("user", "assistant") or "tool_calls" in message:
            arranged.append(message)
            continue
        if role == due:
            arranged.append(message)
        elif arranged and arranged[-1]["role"] == role and "tool_calls" not in arranged[-1]:
            arranged[-1] = _merge([arranged[-1], message])
        else:
            arranged.insert(_place_for(due, arranged), {"role": due, "content": ""})
            arranged.append(message)
        due = "assistant" if role == "user" else "user"
    return arranged


def _place_for(role: str, messages: list[Json]) -> int:
    """An empty answer ends a run of calls and results, and an empty question precedes it."""
    at = len(messages)
    while role == "user" and at and (messages[at - 1]["role"] == "tool" or "tool_calls" in messages[at - 1]):
        at -= 1
    return at


def _merge(messages: list[Json]) -> Json:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}

"""Rearranges messages for templates that take only some roles, or only some orders of them."""

from router.json_types import Json
from router.text.prompts.template import Template


def change_role(messages: list[Json], old: str, new: str) -> list[Json]:
    return [message | {"role": new} if message["role"] == old else message for message in messages]


def place_instructions(messages: list[Json], template: Template) -> list[Json]:
    """Where the template needs it: merges the leading system messages, and makes a later one the user's, in place."""
    messages = change_role(messages, "developer", "system")
    num_leading = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    leading = messages[:num_leading]
    later = messages[num_leading:]
    if leading and not template.keeps_second_system:
        leading = [_merge(leading)]
    if not template.keeps_system:
        leading = change_role(leading, "system", "user")
    if not template.keeps_later_system:
        later = change_role(later, "system", "user")
    return leading + later


def alternate(messages: list[Json]) -> list[Json]:
    """Makes user and assistant take turns, the user first. Such templates do not count calls and their results.

    Neighbours of one role are merged. Where a call stands between them, an empty message of the other role is added.
    """
    arranged: list[Json] = []
    next_role = "user"
    for message in messages:
        role = message["role"]
        if role not in ("user", "assistant") or "tool_calls" in message:
            arranged.append(message)
            continue
        if role == next_role:
            arranged.append(message)
        elif arranged and arranged[-1]["role"] == role and "tool_calls" not in arranged[-1]:
            arranged[-1] = _merge([arranged[-1], message])
        else:
            arranged.insert(_place_for(next_role, arranged), {"role": next_role, "content": ""})
            arranged.append(message)
        next_role = "assistant" if role == "user" else "user"
    return arranged


def _place_for(role: str, messages: list[Json]) -> int:
    """An empty answer ends a run of calls and results, and an empty question precedes it."""
    index = len(messages)
    if role != "user":
        return index
    while index > 0 and (messages[index - 1]["role"] == "tool" or "tool_calls" in messages[index - 1]):
        index -= 1
    return index


def _merge(messages: list[Json]) -> Json:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}

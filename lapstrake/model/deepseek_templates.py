"""Chat templates for DeepSeek V3.2 and V4, whose checkpoints have an encoder in Python and no template.

The wording of the instructions is DeepSeek's, since the models were trained on it.
"""

import json
from typing import TYPE_CHECKING

from shards.checkpoint.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

V4_ENCODER = "encoding/encoding_dsv4.py"  # searched for a phrase, and never run


def _example(section: str, name: str) -> str:
    return (
        f"<｜DSML｜{section}>\n"
        f'<｜DSML｜invoke name="${name}">\n'
        '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n'
        "...\n</｜DSML｜invoke>\n"
        f'<｜DSML｜invoke name="${name}2">\n'
        "...\n</｜DSML｜invoke>\n"
        f"</｜DSML｜{section}>"
    )


_V32_BEFORE_TOOLS = (
    "## Tools\n\n"
    "You have access to a set of tools you can use to answer the user's question.\n"
    'You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply '
    f"to the user:\n{_example('function_calls', 'FUNCTION_NAME')}\n\n"
    "String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects "
    'should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" '
    "for other types (numbers, booleans, arrays, objects).\n\n"
    "If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking "
    "block. Here is an example:\n\n"
    "<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n\n"
    "<function_results>\n...\n</function_results>\n\n"
    "<think>...thinking about results</think>\n\n"
    "Here are the functions available in JSONSchema format:\n<functions>\n"
)
_V4_BEFORE_TOOLS = (
    "## Tools\n\n"
    "You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "
    f'"<｜DSML｜tool_calls>" block like the following:\n\n{_example("tool_calls", "TOOL_NAME")}\n\n'
    'String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, '
    'arrays, objects), pass the value in JSON format and set `string="false"`.\n\n'
    "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside "
    "<think>...</think> BEFORE any tool calls or final response.\n\n"
    "Otherwise, output directly after </think> with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n"
)
_V4_AFTER_TOOLS = "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
_GREAT_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, "
    "rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
    "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
)
_GREATEST_EFFORT = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the "
    "problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying "
    "cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles and are certain "
    "that no assumption remains unchecked and no error remains undiscovered.\n\n"
)

# A result says nothing of its call, so the results of one round are put in the order of the calls.
_COMMON = r"""
{%- set thinks = thinking | default(enable_thinking | default(thinks_by_default)) %}
{%- set turns = messages | selectattr('role', 'in', ['user', 'assistant', 'tool']) | list %}
{%- set state = namespace(last_question=-1, call_ids=[], results=[]) %}
{%- for message in turns %}
    {%- if message.role == 'user' or (message.role == 'tool' and results_are_questions) %}
        {%- set state.last_question = loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- macro keep_result(message) %}
    {%- set id = message.tool_call_id | default(none) %}
    {%- set place = state.call_ids.index(id) if id in state.call_ids else 0 %}
    {%- set state.results = state.results + [{'place': place, 'text': message.content}] %}
{%- endmacro %}
{%- macro answer(message, shows_reasoning) %}
    {{- '<think>' ~ (message.reasoning_content or '') if shows_reasoning }}</think>{{ message.content or '' }}
    {%- set state.call_ids = (message.tool_calls or []) | map(attribute='id') | list %}
    {%- for call in message.tool_calls or [] %}
        {{- '\n\n' ~ calls_open ~ '\n' if loop.first }}<｜DSML｜invoke name="{{ call.function.name }}">{{ '\n' }}
        {%- for key, value in call.function.arguments.items() -%}
            <｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
            {{- value if value is string else value | tojson }}</｜DSML｜parameter>{{ '\n' }}
        {%- else %}
            {{- no_arguments }}
        {%- endfor -%}
        </｜DSML｜invoke>{{ '\n' }}{{ calls_close if loop.last }}
    {%- endfor -%}
    <｜end▁of▁sentence｜>
{%- endmacro -%}
<｜begin▁of▁sentence｜>{{ efforts.get(reasoning_effort | default(none), '') if thinks }}
{{- messages | selectattr('role', 'eq', 'system') | join('\n\n', 'content') }}
{%- for tool in tools or [] %}
    {{- '\n\n' ~ before_tools if loop.first }}
    {%- set f = tool.function %}
    {%- set three_keys = {'name': f.name, 'description': f.description or '', 'parameters': f.parameters or {}} %}
    {{- (three_keys if tools_have_three_keys else f) | tojson }}{{ '\n' }}{{ after_tools if loop.last }}
{%- endfor %}
"""

_V32_TURNS = r"""
{%- for message in turns %}
    {%- set before = loop.previtem.role if not loop.first %}
    {%- set header = '\n\n' if before == 'tool' else '<｜Assistant｜>' %}
    {%- if message.role == 'user' %}
        {{- header ~ '</think>' if before in ['user', 'tool'] }}<｜User｜>{{ message.content }}
    {%- elif message.role == 'assistant' %}
        {{- header }}{{ answer(message, thinks and loop.index0 > state.last_question) }}
    {%- else %}
        {{- keep_result(message) }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {{- '\n\n<function_results>' }}
            {%- for result in state.results | sort(attribute='place') %}
                {{- '\n<result>' ~ result.text ~ '</result>' }}
            {%- endfor %}
            {{- '\n</function_results>' }}
            {%- set state.results = [] %}
        {%- endif %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '\n\n' if turns and turns[-1].role == 'tool' else '<｜Assistant｜>' }}{{ '<think>' if thinks else '</think>' }}
{%- endif %}"""

# Results and the user's texts share one turn. With tools, all earlier reasoning stays.
_V4_TURNS = r"""
{%- for message in turns %}
    {%- if message.role == 'assistant' -%}
        <｜Assistant｜>{{ answer(message, thinks and (tools or loop.index0 > state.last_question)) }}
    {%- else %}
        {%- if not state.results %}
            {{- '<｜User｜>' if loop.first or loop.previtem.role == 'assistant' else '\n\n' }}
        {%- endif %}
        {{- message.content if message.role == 'user' else keep_result(message) }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {%- for result in state.results | sort(attribute='place') %}
                {{- '\n\n' if not loop.first }}<tool_result>{{ result.text }}</tool_result>
            {%- endfor %}
            {%- set state.results = [] %}
        {%- endif %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinks else '</think>' }}{% endif %}"""


def _template(turns: str, section: str, **constants: object) -> str:
    constants |= {"calls_open": f"<｜DSML｜{section}>", "calls_close": f"</｜DSML｜{section}>"}
    lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}" for name, value in constants.items()]
    return "\n".join(lines) + _COMMON + turns


def _v4(efforts: dict[str, str]) -> str:
    return _template(
        _V4_TURNS,
        section="tool_calls",
        thinks_by_default=True,
        efforts=efforts,
        before_tools=_V4_BEFORE_TOOLS,
        after_tools=_V4_AFTER_TOOLS,
        tools_have_three_keys=True,
        no_arguments="",
        results_are_questions=True,
    )


V32 = _template(
    _V32_TURNS,
    section="function_calls",
    thinks_by_default=False,
    efforts={},
    before_tools=_V32_BEFORE_TOOLS,
    after_tools="</functions>\n",
    tools_have_three_keys=False,
    no_arguments="\n",
    results_are_questions=False,
)
V4 = _v4({"low": "", "high": _GREAT_EFFORT, "xhigh": _GREAT_EFFORT, "max": _GREATEST_EFFORT})
V4_PREVIEW = _v4({"high": "", "max": _GREAT_EFFORT})


def template_for(source: Source, model_type: str, tokenizer: "PreTrainedTokenizerBase") -> str | None:
    if "<｜Assistant｜>" not in tokenizer.get_added_vocab():
        return None
    if model_type in ("deepseek_v4", "deepseek_ref"):
        encoder = source.find(V4_ENCODER)
        return V4_PREVIEW if encoder and b"Beyond maximum" not in encoder.read_bytes() else V4
    return V32 if model_type == "deepseek_v32" else None

"""Small chat templates. Each has the habits of one kind of published template, bad ones included."""

# Takes everything, prints any role, and has a switch for thinking.
LENIENT = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.name or m.role }}
    {{- ' ' + (m.content.split('</think>')[-1] if m.role == 'assistant' else m.content) }}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function.name }} {{ c.function.arguments | tojson }}</tool_call>
    {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '<think></think>' if enable_thinking is false }}{% endif %}"""

# One system message, at the start. Makes a tag of each argument's key. Always thinks.
TAGGED = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}
    {%- if m.role not in ('user', 'assistant', 'tool') and not (m.role == 'system' and loop.first) %}
        {{- raise_exception('No ' ~ m.role ~ ' message here.') }}
    {%- endif %}<|im_start|>{{ m.role }} {{ m.content | trim }}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function.name }}
        {%- for key, value in c.function.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}</tool_call>
    {%- endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant<think>"""

# Shows tools, but no calls.
CALL_BLIND = """
{%- if tools %}<|im_start|>Answer with <|tool_call|> and a list. {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant"""

# Like gpt-oss's: drops later instructions, a second call, and the text beside a call once there is an answer.
CHANNELS = """<|start|>system<|message|>Effort: {{ reasoning_effort or 'medium' }}
{%- for t in tools or () %} {{ t.function.name + ': ' + t.function.description }}
    {%- for p in (t.function.parameters or {}).get('properties', {}).values() if p.enum %}{{ '=' + p.default }}
    {%- endfor %}
{%- endfor %}<|end|>
{%- set latest = namespace(name='') %}
{%- for m in messages %}
    {%- if m.role in ('system', 'developer') and loop.first %}<|start|>developer<|message|>{{ m.content }}<|end|>
    {%- elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>
    {%- elif m.role == 'tool' %}<|start|>{{ latest.name }}<|message|>{{ m.content }}<|end|>
    {%- elif 'tool_calls' in m %}
        {%- if m.content and m.thinking %}{{ raise_exception('Text or thinking, not both.') }}{% endif %}
        {%- set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}
        {%- if (m.content or m.thinking) and not answers | list -%}
            <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
        {%- endif %}
        {%- set latest.name = m.tool_calls[0].function.name -%}
        <|start|>assistant to={{ latest.name }}<|channel|>commentary<|message|>
        {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
    {%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
    {%- endif %}
{%- endfor %}<|start|>assistant"""

# Like DeepSeek V3.1's: gathers system messages, has no place for tools, and joins arguments as a string.
JOINING = """{{ messages | selectattr('role', 'eq', 'system') | join('\n\n', 'content') }}
{%- for m in messages %}
    {%- if m.role == 'user' %}<｜User｜>{{ m.content }}
    {%- elif m.role == 'tool' %}<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>
    {%- elif 'tool_calls' in m %}<｜Assistant｜>
        {%- for c in m.tool_calls %}{{ m.content + '<｜tool▁calls▁begin｜>' if loop.first -}}
            <｜tool▁call▁begin｜>{{ c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}<｜tool▁call▁end｜>
        {%- endfor %}<｜tool▁calls▁end｜><｜end▁of▁sentence｜>
    {%- elif m.role == 'assistant' %}<｜Assistant｜>{{ m.content }}<｜end▁of▁sentence｜>
    {%- endif %}
{%- endfor %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}"""

# Like DeepSeek V3's: the same, with the arguments in a fence.
FENCING = JOINING.replace(
    "c.function.name + '<｜tool▁sep｜>' + c.function.arguments",
    r"c.type + '<｜tool▁sep｜>' + c.function.name + '\n```json\n' + c.function.arguments + '\n```'",
)

# Like Mistral's: roles alternate, ids have nine characters, and the system message needs a final question.
ALTERNATING = """
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set turns = messages if system is none else messages[1:] %}
{%- for m in turns if m.role != 'tool' and 'tool_calls' not in m %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate.') }}{% endif %}
{%- endfor %}
{%- if tools %}[TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in turns %}
    {%- if m.role == 'user' %}[INST]{{ system + ' ' if system and loop.last }}{{ m.content }}[/INST]
    {%- elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }} {{ m.content }}
    {%- else %}
        {%- for c in m.tool_calls %}
            {%- if not c.id or c.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif -%}
            [TOOL_CALLS]{{ c.id }} {{ c.function | tojson }}
        {%- else %}{{ m.content }}
        {%- endfor %}</s>
    {%- endif %}
{%- endfor %}"""

# Like Kimi's: a call's id is the only place for its name.
NAMED_BY_ID = """
{%- if tools %}<|im_system|>tools<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_system|>{{ m.role }}<|im_middle|>
    {%- if m.role == 'tool' %}From {{ m.tool_call_id }}: {% endif %}{{ m.content }}
    {%- for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>
        {{- c.function.arguments | tojson }}<|tool_call_end|>
    {%- endfor %}<|im_end|>
{%- endfor %}<|im_system|>assistant<|im_middle|>"""

TEMPLATES = {
    "lenient": LENIENT,
    "tagged": TAGGED,
    "call-blind": CALL_BLIND,
    "channels": CHANNELS,
    "joining": JOINING,
    "fencing": FENCING,
    "alternating": ALTERNATING,
    "named by id": NAMED_BY_ID,
}

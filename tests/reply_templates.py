"""A small chat template for each reply format, which writes one question and one answer."""

JSON = "{{ f.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + JSON + "}"
THOUGHT = "<think>\n{{ m.reasoning }}\n</think>\n\n"
CHATML = ("<|im_start|>assistant\n", "<|im_end|>")
DEEPSEEK = ("<｜Assistant｜>", "<｜end▁of▁sentence｜>")
DEEPSEEK_SECTION = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
MISTRAL = ("[/INST]", "</s>")
GIGACHAT = ("assistant<|role_sep|>\n", "<|message_sep|>\n\n")


def template(turn, call, section=("", ""), between="", thought=THOUGHT, text="{{ m.content }}", most=9):
    source = (
        "{% set m = messages[-1] %}{{ tools | map(attribute='function.name') | join(' ') }} {{ messages[0].content }}"
        + turn[0]
        + "{% if not add_generation_prompt %}{% if m.reasoning %}"
        + thought
        + "{% endif %}{% if m.content %}"
        + text
        + "{% endif %}{% if m.tool_calls %}"
        + section[0]
        + f"{{% for c in m.tool_calls[:{most}] %}}{{% set f = c.function %}}{{% if not loop.first %}}"
        + between
        + "{% endif %}"
        + call
        + "{% endfor %}"
        + section[1]
        + "{% endif %}"
        + turn[1]
        + "{% endif %}"
    )
    return source.replace("%}\n", "%}{{ '\\n' }}").replace(" {%", "{{ ' ' }}{%")  # transformers would trim them


def each_argument(source):
    return "{% for k, v in f.arguments.items() %}" + source + "{% endfor %}"


def glm(gap):
    argument = "<arg_key>{{ k }}</arg_key>" + gap + "<arg_value>" + VALUE + "</arg_value>" + gap
    call = gap + "<tool_call>{{ f.name }}" + gap + each_argument(argument) + "</tool_call>"
    return template(("<|assistant|>", ""), call, thought=gap + "<think>{{ m.reasoning }}</think>")


def hy3(suffix):
    argument = "<arg_key#>{{ k }}</arg_key#>\n<arg_value#>" + VALUE + "</arg_value#>\n"
    source = template(
        ("<｜hy_Assistant#｜>", "<｜hy_eos#｜>"),
        "<tool_call#>{{ f.name }}<tool_sep#>\n" + each_argument(argument) + "</tool_call#>\n",
        section=("<tool_calls#>\n", "</tool_calls#>"),
        thought="<think#>{{ m.reasoning }}</think#>",
    )
    return source.replace("#", suffix)


def dsml(section):
    argument = '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + VALUE
    call = '<｜DSML｜invoke name="{{ f.name }}">\n' + each_argument(argument + "</｜DSML｜parameter>\n")
    return template(DEEPSEEK, call + "</｜DSML｜invoke>\n", (f"\n\n<｜DSML｜{section}>\n", f"</｜DSML｜{section}>"))


GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
ELEMENTS = (
    "{% macro value(v) %}{% if v is mapping %}{% for k, w in v.items() %}{{ element(k, w) }}{% endfor %}"
    "{% elif v is iterable and v is not string %}{% for w in v %}{{ element('item', w) }}{% endfor %}"
    "{% else %}" + VALUE + "{% endif %}{% endmacro %}"
    "{% macro element(k, v) %}#<{{ k }}>{{ value(v) }}#</{{ k }}>{% endmacro %}"
)
MINIMAX_M3 = ELEMENTS + template(
    ("]~b]ai\n", "[e~["),
    '#<invoke name="{{ f.name }}">{{ value(f.arguments) }}#</invoke>\n',
    section=("#<tool_call>\n", "#</tool_call>"),
    thought="<mm:think>{{ m.reasoning }}</mm:think>",
)

# By the format's name, and what sets a variant apart.
TEMPLATES = {
    "qwen": template(CHATML, f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n"),
    "qwen-xml": template(
        CHATML,
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument(
            "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
        )
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "glm 4.5": glm("\n"),
    "glm 4.7": glm(""),
    "hy3": hy3(""),
    "hy3 with a suffix": hy3(":opensource"),
    "minimax": template(
        ("]~b]ai\n", "[e~["),
        '<invoke name="{{ f.name }}">\n'
        + each_argument('<parameter name="{{ k }}">' + VALUE + "</parameter>\n")
        + "</invoke>\n",
        section=("\n<minimax:tool_call>\n", "</minimax:tool_call>"),
    ),
    "granite": template(("<|end_of_role|>", "<|end_of_text|>"), OBJECT, ("<|tool_call|>[", "]"), ", "),
    "nemotron": template(CHATML, OBJECT, ("<TOOLCALL>[", "]</TOOLCALL>"), ", "),
    "mistral": template(MISTRAL, OBJECT, ("[TOOL_CALLS] [", "]"), ", "),
    "mistral without a space": template(MISTRAL, OBJECT, ("[TOOL_CALLS][", "]"), ", "),
    "mistral-v11": template(MISTRAL, "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON),
    "mistral-v13": template(
        MISTRAL, "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON, thought="[THINK]{{ m.reasoning }}[/THINK]"
    ),
    "llama": template(
        ("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        "<|python_tag|>" + OBJECT.replace('"arguments"', '"parameters"'),
        most=1,
    ),
    "gigachat-3": template(GIGACHAT, "<|message_sep|>\n\nfunction call<|role_sep|>\n" + OBJECT, most=1),
    "gigachat-3.1": template(GIGACHAT, "<|function_call|>" + OBJECT, most=1),
    "deepseek-v3": template(
        DEEPSEEK,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n" + JSON + "\n```<｜tool▁call▁end｜>",
        section=DEEPSEEK_SECTION,
        between="\n",
    ),
    "deepseek-v3.1": template(
        DEEPSEEK, "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>", DEEPSEEK_SECTION
    ),
    "deepseek-v3.2": dsml("function_calls"),
    "deepseek-v4": dsml("tool_calls"),
    "gemma-4": GEMMA_VALUE
    + template(
        ("<|turn>model\n", "{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}"),
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thought="<|channel>thought\n{{ m.reasoning }}\n<channel|>",
    ),
    "lfm-2": template(
        CHATML,
        "{{ f.name }}("
        + each_argument("{{ k }}={{ v | tojson if v is iterable else v }}{{ ', ' if not loop.last }}")
        + ")",
        section=("<|tool_call_start|>[", "]<|tool_call_end|>"),
        between=", ",
    ),
    "minimax-m3": MINIMAX_M3.replace("#", "]<]minimax[>["),
    "kimi-k2": template(
        ("assistant<|im_middle|>", "<|im_end|>"),
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "harmony": template(
        ("<|start|>assistant", "{{ '<|call|>' if m.tool_calls else '<|return|>' }}"),
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + JSON,
        thought="<|channel|>analysis<|message|>{{ m.reasoning }}<|end|><|start|>assistant",
        text="<|channel|>final<|message|>{{ m.content }}",
        most=1,
    ),
    "solar": template(
        ("<|begin|>assistant", "{{ '<|calls|>' if m.tool_calls }}"),
        "<|tool_call:begin|>{{ c.id }}<|tool_call:name|>{{ f.name }}<|tool_call:args|>" + JSON + "<|tool_call:end|>",
        section=("<|tool_calls|>", ""),
        thought="<|think|>{{ m.reasoning }}<|end|><|begin|>assistant",
        text="<|content|>{{ m.content }}<|end|>{{ '<|begin|>assistant' if m.tool_calls }}",
    ),
}

"""A model that says what a script tells it to, behind the real front end and router. Its format is Qwen's."""

import json
import re

from shards.protocol.messages import BLOCK, Token
from tests.local_app import EOS, BlankShard, LocalApp

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>{% endif %}"
    "{% for document in documents or [] %}[{{ document.text }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
KEY, OTHER_KEY = "user-key", "admin-key"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def tide_agent(prompt):
    """Calls `high_tide`, and then reports its result. It thinks unless the prompt has closed the thought."""
    thought = "" if prompt.endswith("</think>") else "<think>Tides turn.</think>"
    if results := re.findall(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt, re.DOTALL):
        return f"{thought}High tide is at {results[-1]}."
    return f"{thought}Let me look.{call('high_tide', port='Tromsø')}"


class ScriptedShard(BlankShard):
    """Its cache holds token ids, so it knows a prompt's cached prefix too. A grammar overrules the script."""

    tokenizer = None

    def __init__(self):
        super().__init__()
        self.script = tide_agent  # from a prompt's text to the reply's
        self.prompts = []
        self._blocks = {}  # their tokens
        self._sequences = {}  # by slot

    def __call__(self, step, previous):
        output = super().__call__(step, previous)
        for chunk, sampled in zip(step.chunks, output.sampled):
            if chunk.init:
                self._sequences[chunk.seq_slot] = {"prompt_len": chunk.init.prompt_len, "table": []}
            sequence = self._sequences[chunk.seq_slot]
            sequence["table"] += chunk.blocks
            for position, token in enumerate(chunk.tokens, chunk.position):
                self._blocks.setdefault(sequence["table"][position // BLOCK], [0] * BLOCK)[position % BLOCK] = token
            if sampled:
                token = self._next(sequence, position=chunk.position + len(chunk.tokens))
                if chunk.allowed is None or int(chunk.allowed[token // 32]) >> token % 32 & 1:
                    sampled[:] = [Token(token, -0.5)]
        return output

    def _next(self, sequence, position):
        if "reply" not in sequence:
            tokens = [token for block in sequence["table"] for token in self._blocks.get(block, ())]
            self.prompts.append(self.tokenizer.decode(tokens[: sequence["prompt_len"]]))
            sequence["reply"] = self.tokenizer.encode(self.script(self.prompts[-1]))
        index = position - sequence["prompt_len"]
        return sequence["reply"][index] if index < len(sequence["reply"]) else EOS


def scripted_app(folder):
    shard = ScriptedShard()
    app = LocalApp(folder, {}, shard, keys=(KEY, OTHER_KEY), template=TEMPLATE)
    app.client.headers["Authorization"] = f"Bearer {KEY}"
    app.shard = shard
    shard.tokenizer = app.tokenizer
    return app

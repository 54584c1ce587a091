"""A toy model whose answer is a hash of what it reads back from its cache, so any misplaced block changes it."""

import numpy as np

from shards.protocol.errors import StaleStep
from shards.protocol.messages import BLOCK, HopReport, Output, ShardInfo, Token

LAYERS, VOCABULARY = 8, 5


def mix(total, value):
    return hash((total, value))


def answer(prompt, count):
    """Tokens and rows, worked out with no cache."""
    tokens, totals, rows = list(prompt), [0] * LAYERS, []
    for position in range(len(prompt) + count - 1):
        hidden, row = tokens[position], []
        for layer in range(LAYERS):
            hidden = totals[layer] = mix(totals[layer], hidden)
            row.append([hidden % 8])
        rows.append(row)
        if position == len(tokens) - 1:
            tokens.append(hidden % VOCABULARY)
    return tokens[len(prompt) :], np.array(rows)


class ToyShard:
    def __init__(self, layers, blocks=64, states=0, seq_slots=8, step_tokens=32, seconds=0.001, name="toy"):
        self.info = ShardInfo(
            name,
            layers,
            "cpu",
            "float32",
            "toy",
            0,
            0,
            blocks,
            states,
            seq_slots,
            step_tokens,
            4096,
            {},
            {},
        )
        self.seconds, self.seq_slots, self.pages, self.states = seconds, {}, {}, {}
        self.after_drafts = {}  # by sequence slot and position: the states that its latest chunk may be continued from

    def __call__(self, step, previous):
        hidden, rows, sampled, inputs = [], [], [], previous and iter(previous.hidden)
        for chunk in step.chunks:
            own = self._chunk(
                step.span, chunk, [next(inputs) for _ in chunk.tokens] if previous else chunk.tokens, rows
            )
            hidden += own
            tokens = [value % VOCABULARY for value in own[len(own) - chunk.num_samples :]]
            drafts = chunk.tokens[len(own) - chunk.num_samples + 1 :]
            right = next((at for at, draft in enumerate(drafts) if draft != tokens[at]), len(drafts))
            sampled.append([Token(token) for token in tokens[: right + 1]])
        report = HopReport(step.span, np.array(rows, np.uint8), self.seconds * len(step.span.layers), 0.0, 0)
        return Output(hidden, [*(previous.hops if previous else []), report], sampled, [[] for _ in sampled])

    def _chunk(self, span, chunk, inputs, rows):
        if init := chunk.init:
            self.seq_slots[chunk.seq_slot] = init.state, []
            self.after_drafts[chunk.seq_slot] = {}
            self.states[init.state] = dict(self.states.get(init.restore, {}) if init.restore >= 0 else {})
        if chunk.seq_slot not in self.seq_slots:
            raise StaleStep
        slot, table = self.seq_slots[chunk.seq_slot]
        table += chunk.blocks
        state = dict(self.after_drafts[chunk.seq_slot].get(chunk.position, self.states[slot]))
        after_drafts = self.after_drafts[chunk.seq_slot] = {}
        first_draft = chunk.position + len(inputs) - max(0, chunk.num_samples - 1)
        outputs = []
        for position, hidden in enumerate(inputs, chunk.position):
            rows.append([])
            for layer in span.layers:
                if self.info.states and layer % 2:  # a recurrent layer
                    hidden = state[layer] = mix(state.get(layer, 0), hidden)
                else:
                    before = (position - 1) % BLOCK
                    # Each position also notes the first one, which must still be what it was.
                    total = self.pages.get((table[(position - 1) // BLOCK], before, layer)) if position else (0, 0)
                    first = self.pages.get((table[0], 0, layer), (0, 0))[0] if position else None
                    total = total or (0, 0)
                    hidden = mix(total[0], hidden) + (position > 0 and first != total[1])
                    self.pages[table[position // BLOCK], position % BLOCK, layer] = hidden, first or hidden
                rows[-1].append([hidden % 8])
            outputs.append(hidden)
            if position == first_draft - 1:
                self.states[slot] = dict(state)
            elif position >= first_draft:
                after_drafts[position + 1] = dict(state)
        if chunk.save >= 0:
            self.states[chunk.save] = dict(self.states[slot])
        return outputs

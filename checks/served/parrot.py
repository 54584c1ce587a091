"""A real service whose model only ever says PHRASE."""

import json
import os
import signal
import time
from contextlib import contextmanager

from tokenizers.pre_tokenizers import ByteLevel

from shards.actor.worker import Worker
from tests.checkpoints import IDS, build, write_checkpoint
from tests.serving import site, until

KEY = "open-sesame"
PHRASE = '<img src=x onerror="document.title=1"><b>é</b>\x1b[2J\x9b1m\r\n'
NAME = "<i>parrot</i>\x1b]0;title\x07"
LAYERS, EXPERTS, ANSWER_TOKENS = 61, 384, 3


def write_parrot(folder):
    """All logits are equal, so greedy decoding draws token 0, which is PHRASE."""
    config, tensors = build("granitemoe", num_hidden_layers=LAYERS, num_local_experts=EXPERTS, intermediate_size=2)
    tensors["model.norm.weight"].zero_()
    write_checkpoint(folder, config, tensors)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ((spelled, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(PHRASE)
    tokenizer["model"]["vocab"][spelled] = tokenizer["model"]["vocab"].pop("!")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "generation_config.json").write_text(
        json.dumps(IDS | dict(do_sample=False, max_new_tokens=ANSWER_TOKENS))
    )
    return folder


@contextmanager
def parrot(folder):
    """Yields the server, and `without(name)`, inside which that shard is dead."""
    gate = folder / "gate"

    class Gated(Worker):
        def load(self):
            while gate.exists():
                time.sleep(0.05)
            super().load()

    @contextmanager
    def without(name):
        gate.touch()
        os.kill(server.shards()[name]["pid"], signal.SIGKILL)
        try:
            until(lambda: name not in server.shards())
            yield
        finally:
            gate.unlink()
            server.wait_for(2)  # the next test has the same service

    with site({"LAPSTRAKE_API_KEY": KEY}) as cluster:
        server = cluster.start(
            "parrot", write_parrot(folder / "model"), ["0-39", "30-60"], Gated, prefix="/under/here", key=KEY,
            served_model_name=NAME, backend="transformers", move_hand_overs=False, max_expert_series=LAYERS,
        )  # fmt: skip
        yield server, without

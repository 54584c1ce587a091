"""A real service whose model only ever says PHRASE."""

import json
import os
import signal
from contextlib import contextmanager

from tokenizers.pre_tokenizers import ByteLevel

from checks.served.parrot_worker import EXPERTS, LAYERS, ParrotWorker
from tests.checkpoints import IDS, build, write_checkpoint
from tests.serving import until

KEY = "open-sesame"
PHRASE = '<img src=x onerror="document.title=1"><b>é</b>\x1b[2J\x9b1m\r\n'
NAME = "<i>parrot</i>\x1b]0;title\x07"
ANSWER_TOKENS = 3


def write_parrot(folder):
    """The workers read no weights, and always draw token 0, which is PHRASE."""
    config, tensors = build("granitemoe")
    write_checkpoint(folder, config | dict(num_hidden_layers=LAYERS, num_local_experts=EXPERTS), tensors)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ((spelled, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(PHRASE)
    tokenizer["model"]["vocab"][spelled] = tokenizer["model"]["vocab"].pop("!")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "generation_config.json").write_text(json.dumps(IDS | dict(max_new_tokens=ANSWER_TOKENS)))
    return folder


@contextmanager
def parrot(site, folder):
    """Yields the server, and `without(name)`, inside which that shard is dead."""
    gate = folder / "gate"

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

    node = site.add_node({"LAPSTRAKE_API_KEY": KEY}, parrot=1)
    server = site.start(
        "parrot",
        write_parrot(folder),
        ["0-39", "30-60", {"layers": "0-60", "name": "unplaced", "resources": {"<i>crane</i>": 2}}],
        ParrotWorker,
        prefix="/under/here",
        key=KEY,
        router={"resources": {"parrot": 1}},
        served_model_name=NAME,
        move_hand_overs=False,
        speculation=False,
        max_expert_series=LAYERS,
        allowed_origins=[f"http://localhost:{site.port}"],
        wait=False,  # for a shard that no node can hold
    )
    server.wait_for(2)
    yield server, without
    site.stop("parrot", wait=False)  # Serve gives even a replica that was never placed 30 s to stop
    site.cluster.remove_node(node)

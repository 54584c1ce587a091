"""Tiny checkpoints with a multi-token-prediction head, and what transformers' `MtpModel` says that it drafts."""

import copy
import json
import re
import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests import checkpoints, oracle
from tests.checkpoints import LAYERS

HIDDEN = 64
HEAD_KEY = re.compile(rf"^mtp\.|\.layers\.{LAYERS}\.")

# `MtpModel` cannot load these. Their heads run as transformers' model of one layer, with these options and tensors.
BY_HAND = {
    "deepseek_v4": (
        dict(compress_ratios=[0], num_hash_layers=0),
        {r"mtp\.0\.(?=norm|hc_head)": "", r"mtp\.": "layers."},
    ),
    "glm5_next": (
        dict(layer_types=["full_attention"], indexer_types=["full"], mlp_layer_types=["sparse"]),
        {rf"layers\.{LAYERS}\.shared_head\.": "", rf"layers\.{LAYERS}\.": "layers.0."},
    ),
}


def family_of(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


def without_head(tensors):
    return {key: tensor for key, tensor in tensors.items() if not HEAD_KEY.search(key)}


def build(family):
    """As `checkpoints.build`, which has the heads of DeepSeek V3's and Qwen3.5's forms already."""
    config, tensors = checkpoints.build(family)

    def like(old, new):
        """New tensors with the shapes of those whose keys match."""
        shapes = {re.sub(old, new, key): tensor.shape for key, tensor in tensors.items() if re.match(old, key)}
        return fresh(shapes)

    def fresh(shapes):
        text = config.get("text_config", config)
        return {key: checkpoints.random_tensor(family, key, torch.Size(shape), text) for key, shape in shapes.items()}

    def norms(*names):
        centre = 0 if checkpoints.has_centred_norms(family) else 1
        return {key: 0.1 * x + centre for key, x in fresh(dict.fromkeys(names, (HIDDEN,))).items()}

    square = [HIDDEN, HIDDEN]
    if family.startswith("qwen4"):
        del tensors["mtp.fc.weight"], tensors["mtp.norm.weight"]
        tensors |= fresh({"mtp.fc_embedding.weight": square, "mtp.fc_hidden.weight": square})
        tensors |= fresh({"mtp.pre_fc_norm_hidden.weight": [4 * HIDDEN]})
        tensors |= like(r"model\.language_model\.(?=hyper_connection_mixer)", "mtp.")
    elif family == "mellum":
        tensors |= like(r"model\.layers\.0\.", "mtp.layers.0.") | fresh({"mtp.fc.weight": [HIDDEN, 2 * HIDDEN]})
        tensors |= norms("mtp.norm.weight", "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight")
    elif family == "deepseek_v4":  # its layer 5 has only a window, and a router
        tensors |= like(r"layers\.5\.", "mtp.0.") | like("hc_head_", "mtp.0.hc_head_")
        tensors |= fresh({"mtp.0.e_proj.weight": square, "mtp.0.h_proj.weight": square})
        tensors |= norms("mtp.0.norm.weight", "mtp.0.enorm.weight", "mtp.0.hnorm.weight")
    elif family == "glm5_next":
        tensors = {key: tensor for key, tensor in tensors.items() if f".layers.{LAYERS}.hc_" not in key}
    return config, tensors


@cache
def load(folder):
    main = copy.copy(oracle.load(str(folder)))
    main.config = copy.deepcopy(main.config)
    text = main.config.get_text_config()
    # What transformers knows only of some families, or only at the published number of layers.
    main._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{LAYERS}\."]
    text.num_mtp_layers = 1
    text.mtp_layer_types = getattr(text, "layer_types", [None])[0 if text.model_type == "mellum" else -1 :][:1]
    text.mtp_mlp_layer_types = getattr(text, "mlp_layer_types", [None])[-1:]
    stored = {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}
    head = {key.replace("language_model.", ""): tensor for key, tensor in stored.items() if HEAD_KEY.search(key)}
    with tempfile.TemporaryDirectory() as unwrapped:  # it finds no head inside a multimodal wrapper
        save_file(head, f"{unwrapped}/model.safetensors", {"format": "pt"})
        main.config.name_or_path = unwrapped
        model = MtpModel.from_pretrained(main).eval()
    # Some families' layers also return the positions that they attended to.
    model.layers[0].mtp_block.register_forward_hook(
        lambda _, __, output: output[0] if type(output) is tuple else output
    )
    return model


@torch.inference_mode()
def model_states(folder, tokens):
    """[T, streams * hidden]: what `generate(use_mtp=True)` hands to the head."""
    main = oracle.load(str(folder))
    if family_of(folder) == "deepseek_v4":
        return _run(main, tokens)[1]
    unmerged = {"tie_last_hidden_states": False} if hasattr(main.get_decoder(), "hyper_connection_mixer") else {}
    return main(torch.tensor([tokens]), output_hidden_states=True, use_cache=False, **unmerged).hidden_states[-1][0]


@torch.inference_mode()
def draft_logits(folder, states, tokens, drafts):
    """[len(drafts), vocabulary]: the logits that each draft after `tokens` is chosen from, given the earlier drafts."""
    if (family := family_of(folder)) in BY_HAND:
        return _by_hand(family, states[: len(tokens) - 1], tokens, drafts)
    head = load(folder)
    layer = head.layers[0]
    states = states[: len(tokens) - 1]
    outputs = []
    logits = []
    with layer.mtp_block.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        for depth in range(len(drafts)):
            ids = torch.tensor([tokens[1:] + drafts[:depth]])
            positions = torch.arange(1, ids.shape[1] + 1)[None]
            normed = head.forward_layer(0, states[None], positions, None, input_ids=ids)
            logits.append(head.shared_head(normed[0, -1]))
            chained = outputs[-1] if hasattr(layer, "hyper_connection_mixer") else normed
            states = torch.cat([states, chained[0, -1:]])
    return torch.stack(logits).numpy()


def _run(model, tokens):
    """The last logits, the last layer's streams [T, streams * hidden], and the state after the final norm."""
    streams = []
    with model.get_decoder().hc_head.register_forward_pre_hook(lambda module, inputs: streams.append(inputs[0])):
        output = model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    return output.logits[0, -1], streams[0][0].flatten(1), output.hidden_states[-1][0]


@cache
def _one_layer_model(family):
    """With the head's tensors, which it also returns by the ends of their keys."""
    options, renames = BY_HAND[family]
    config, tensors = checkpoints.build(family, num_hidden_layers=1, **options)
    head = {key: tensor for key, tensor in build(family)[1].items() if HEAD_KEY.search(key)}
    tensors = without_head(tensors)
    for key, tensor in head.items():
        for old, new in renames.items():
            key = re.sub(old, new, key)
        if key in tensors:
            tensors[key] = tensor
    with tempfile.TemporaryDirectory() as folder:
        model = oracle.load(str(checkpoints.write_checkpoint(Path(folder), config, tensors)))
    if family == "glm5_next":  # plain residual connections, in each of its equal streams
        for connection in (model.get_decoder().layers[0].attn_hc, model.get_decoder().layers[0].ffn_hc):
            connection.forward = lambda x: (x.new_ones(x.shape[:3]), torch.eye(4).expand(*x.shape[:3], 4), x[:, :, 0])
    return model, {key.split(".")[-2]: tensor.float() for key, tensor in head.items()}


def _by_hand(family, states, tokens, drafts):
    model, weights = _one_layer_model(family)
    logits = []
    for depth in range(len(drafts)):
        ids = tokens[1:] + drafts[:depth]
        embedded = F.rms_norm(model.get_input_embeddings()(torch.tensor(ids)), [HIDDEN], weights["enorm"], 1e-6)
        normed = F.rms_norm(states.unflatten(1, (-1, HIDDEN)), [HIDDEN], weights["hnorm"], 1e-6)
        if family == "deepseek_v4":
            joined = (embedded @ weights["e_proj"].T)[:, None] + normed @ weights["h_proj"].T
        else:
            joined = (torch.cat([embedded[:, None], normed], 2) @ weights["eh_proj"].T).expand(-1, 4, -1)
        with model.get_decoder().layers[0].register_forward_pre_hook(lambda _, args, x=joined: (x[None], *args[1:])):
            last, streams, final = _run(model, ids)
        logits.append(last)
        states = torch.cat([states, (streams if family == "deepseek_v4" else final)[-1:]])
    return torch.stack(logits).numpy()

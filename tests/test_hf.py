"""Pins what shards/model/hf.py assumes of transformers' private parts, so that an upgrade fails here first."""

import pytest
import torch
from transformers import AutoConfig
from transformers.core_model_loading import Transpose, WeightConverter

from shards.model import hf
from shards.model.hf import Target
from shards.protocol.errors import SetupError
from tests import oracle

LAYER = "model.layers.1"
HIDDEN = torch.randn(1, 9, 64, generator=torch.Generator().manual_seed(0))


def empty(folder, dtype=torch.bfloat16):
    return hf.empty_model(AutoConfig.from_pretrained(folder).get_text_config(), dtype)


def test_an_empty_model_has_memory_only_for_its_rope_and_keeps_routers_in_float32(checkpoint):
    model = empty(checkpoint("deepseek_v3"))
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    assert torch.equal(
        model.model.rotary_emb.inv_freq, oracle.load(str(checkpoint("deepseek_v3"))).model.rotary_emb.inv_freq
    )
    mlp = model.model.layers[1].mlp
    assert (mlp.gate.e_score_correction_bias.dtype, mlp.gate.weight.dtype) == (torch.float32, torch.float32)
    assert mlp.experts.down_proj.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "key", "target"),
    [
        ("mixtral", "block_sparse_moe.experts.3.w1.weight", ("mlp.experts.gate_up_proj", 3, 0, 2)),
        ("mixtral", "block_sparse_moe.experts.3.w3.weight", ("mlp.experts.gate_up_proj", 3, 1, 2)),
        ("mixtral", "block_sparse_moe.gate.weight", ("mlp.gate.weight",)),
        ("granitemoe", "block_sparse_moe.input_linear.weight", ("block_sparse_moe.experts.gate_up_proj",)),
        ("deepseek_v3", "mlp.experts.7.down_proj.weight", ("mlp.experts.down_proj", 7, 0, 1)),
        ("deepseek_v3", "mlp.shared_experts.up_proj.weight", ("mlp.shared_experts.up_proj.weight",)),
        ("qwen3_5_moe", "mlp.experts.gate_up_proj", ("mlp.experts.gate_up_proj",)),
        ("qwen3_5_moe", "mlp.experts.0.up_proj.weight", ("mlp.experts.gate_up_proj", 0, 1, 2)),
    ],
)
def test_published_keys_map_to_the_state_dict(checkpoint, family, key, target):
    model = empty(checkpoint(family))
    stem = "model.language_model.layers.1" if family == "qwen3_5_moe" else LAYER
    found = hf.key_mapper(model)(f"{stem}.{key}")
    assert found == Target(f"{LAYER}.{target[0]}", *target[1:]) and found.key in model.state_dict()


def test_a_conversion_other_than_stacking_is_refused(monkeypatch):
    rule = WeightConverter("experts.down_proj", "experts.down_proj", operations=[Transpose(1, 2)])
    monkeypatch.setattr(hf, "get_model_conversion_mapping", lambda model: [rule])
    with pytest.raises(SetupError, match=r"experts\.down_proj needs a conversion"):
        hf.key_mapper(torch.nn.Module())(f"{LAYER}.mlp.experts.down_proj")


@pytest.mark.parametrize(("family", "transposed"), [("mixtral", False), ("gpt_oss", True)])
@torch.inference_mode()
def test_experts_tell_their_layout_and_activation(checkpoint, family, transposed):
    experts = oracle.load(str(checkpoint(family))).model.layers[1].mlp.experts
    x = HIDDEN[0]
    assert (experts.is_transposed, experts.has_bias) == (transposed, transposed)
    assert hf.has_plain_gate(experts) == (family == "mixtral")

    def project(name, inputs):
        weight = getattr(experts, name)[3]
        return inputs @ weight + getattr(experts, f"{name}_bias")[3] if transposed else inputs @ weight.T

    found = project("down_proj", hf.activate(experts, project("gate_up_proj", x)))
    torch.testing.assert_close(found, experts(x, torch.full((9, 1), 3), torch.ones(9, 1)))


@torch.inference_mode()
def test_a_layer_passes_our_attention_on_and_hands_over_the_latent_alone(checkpoint):
    model = empty(checkpoint("deepseek_v3"), torch.float32)
    seen = {}
    layer = model.model.layers[0].to_empty(device="cpu")

    def exchange(latent):
        seen["latent"] = latent.shape
        return latent.repeat(1, 1, 2, 1)

    def attend(module, q, k, v):
        seen.update(module=module, q=q.shape, k=k.shape, v=v.shape)
        return torch.zeros(1, 9, 4, 16)

    rope = model.model.rotary_emb(HIDDEN, torch.arange(9)[None])
    output = layer(HIDDEN, position_embeddings=rope, attention_mask=None, cache=hf.LatentStore(exchange), attend=attend)
    assert output.shape == HIDDEN.shape
    assert seen == dict(
        module=layer.self_attn, latent=(1, 1, 9, 48), q=(1, 4, 9, 32), k=(1, 4, 18, 32), v=(1, 4, 18, 16)
    )


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
@torch.inference_mode()
def test_a_recurrent_store_carries_a_sequence_across_calls(checkpoint, family):
    mixer = oracle.load(str(checkpoint(family))).model.layers[0].linear_attn
    store = hf.RecurrentStore(torch.zeros(3, mixer.conv_dim), torch.zeros(4, 16, 16))
    parts = [mixer(part, cache=store) for part in HIDDEN.split([2, 1, 5, 1], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), mixer(HIDDEN), atol=1e-5, rtol=0)

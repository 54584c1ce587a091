"""config.json: what it may look like, what is refused, and that each option reaches the kernels."""

import json
import logging
import shutil

import pytest
import torch
from transformers import AutoConfig

from shards.checkpoint.config import ModelConfig, count_layers
from shards.checkpoint.families import FAMILIES
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from tests import checkpoints, hops, oracle, quantised, tiny_configs
from tests.cases import KINDS, assert_fallbacks, sample
from tests.checkpoints import build, write_checkpoint
from tests.test_families import BACKENDS, PROMPTS

FP8 = ["deepseek_v3-fp8", "glm4_moe-fp8-channel"]
ODDLY_SAVED = ["gemma4", "nemotron_h", "deepseek_v4", "phimoe"]  # options by layer, infinity, and several ropes
MIXTRAL = dict(tiny_configs.BASE, **checkpoints.FAMILIES["mixtral"], model_type="mixtral", torch_dtype=None)


def read(folder, fields, encoding="utf-8"):
    (folder / "config.json").write_text(json.dumps(fields), encoding)
    return ModelConfig.read(Source(str(folder)))


@pytest.mark.parametrize(
    ("label", "dtype"),
    [
        ({"torch_dtype": "float16"}, "float16"),
        ({"dtype": "float32"}, "float32"),
        ({"dtype": None, "torch_dtype": "torch.float16"}, "float16"),
        ({"dtype": "float32", "torch_dtype": "float16"}, "float32"),
        ({"dtype": "FP16"}, "float16"),
        ({"dtype": "float8_e4m3fn"}, "bfloat16"),
        ({}, "bfloat16"),
    ],
)
def test_auto_follows_the_label_and_falls_back_to_bfloat16(tmp_path, label, dtype):
    config = read(tmp_path, MIXTRAL | label)
    assert (config.dtype("auto"), config.dtype("float32")) == (dtype, "float32")


def test_a_wrapper_may_label_either_level(tmp_path):
    outer = dict(model_type="qwen3_5_moe", dtype="float32")
    assert read(tmp_path, dict(outer, text_config={})).stored_dtype == "float32"
    assert read(tmp_path, dict(outer, text_config={"dtype": "float16"})).stored_dtype == "float16"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(tmp_path, encoding):
    assert read(tmp_path, MIXTRAL, encoding).num_layers == count_layers(Source(str(tmp_path))) == 8


@pytest.mark.parametrize(
    "family", sample([family for family in FAMILIES if family != "kimi_k2"], [*KINDS, *ODDLY_SAVED])
)
def test_old_and_new_styles_describe_the_same_model(checkpoint, tmp_path, family):
    AutoConfig.from_pretrained(checkpoint(family)).save_pretrained(tmp_path)
    assert "torch_dtype" not in (tmp_path / "config.json").read_text()
    old, new = (ModelConfig.read(Source(str(folder))) for folder in (checkpoint(family), tmp_path))
    assert (old.options, old.digest, old.stored_dtype) == (new.options, new.digest, new.stored_dtype)


@pytest.mark.parametrize("family", sample(["deepseek_v3", "qwen3_5_moe"], ["deepseek_v3"]))
def test_a_new_style_config_gives_the_same_output(checkpoint, tmp_path, family):
    folder = shutil.copytree(checkpoint(family), tmp_path / "new")
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    hops.assert_like_transformers(checkpoint(family), [(hops.load(folder), (0, 7))], PROMPTS[:1])


@pytest.mark.parametrize("number", [float, int])
@pytest.mark.parametrize("name", sample([*FAMILIES, *FP8], [*KINDS, *ODDLY_SAVED, *FP8]))
def test_a_whole_number_may_be_written_with_or_without_a_point(checkpoint, tmp_path, name, number):
    def respell(text):
        return number(float(text)) if float(text).is_integer() else float(text)

    fields = json.loads((checkpoint(name) / "config.json").read_text(), parse_int=respell, parse_float=respell)
    found = read(tmp_path, fields)
    clean = ModelConfig.read(Source(str(checkpoint(name))))
    assert repr(sorted(found.options.items())) == repr(sorted(clean.options.items()))
    assert repr((found.quantization, count_layers(found.source))) == repr((clean.quantization, 8))


def test_a_config_of_floats_gives_the_same_output(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5_moe"), tmp_path / "floats")
    read(folder, json.loads((folder / "config.json").read_text(), parse_int=float))
    hops.assert_like_transformers(checkpoint("qwen3_5_moe"), [(hops.load(folder), (0, 7))], PROMPTS[:1], 2)


def write_modelopt(folder, algorithm):
    fields = dict(producer=dict(name="modelopt"), quantization=dict(quant_algo=algorithm, kv_cache_quant_algo="FP8"))
    (folder / "hf_quant_config.json").write_text(json.dumps(fields))


def test_nvidias_own_file_names_the_format(checkpoint, tmp_path):
    config, tensors = quantised.build("mixtral-fp8-tensor")
    del config["quantization_config"]
    write_checkpoint(tmp_path, config, tensors | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.5)})
    write_modelopt(tmp_path, "FP8")
    shard = hops.load(tmp_path)
    assert shard.info.quantization == "fp8"
    hops.assert_like_transformers(checkpoint("mixtral-fp8-tensor-plain"), [(shard, (0, 7))], PROMPTS[:1], 2)
    for algorithm, cause in [("W4A8_AWQ", "'W4A8_AWQ' is not served"), (4, "hf_quant_config.json is not valid")]:
        write_modelopt(tmp_path, algorithm)
        with pytest.raises(SetupError, match=cause):
            hops.load(tmp_path)


def test_nvidias_file_is_ignored_where_the_weights_are_not_quantised(checkpoint, tmp_path):
    write_modelopt(tmp_path, None)
    assert read(tmp_path, MIXTRAL).quantization is None
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "converted")
    write_modelopt(folder, "NVFP4")
    assert ModelConfig.read(Source(str(folder))).quantization is None


def test_the_digest_follows_only_what_changes_the_output(tmp_path):
    digest = read(tmp_path, MIXTRAL).digest
    trained = dict(use_cache=False, pad_token_id=0, output_router_logits=True, rope_theta=10000, run_name="a")
    trained["rope_scaling"] = dict(type="default", note="a")
    assert read(tmp_path, MIXTRAL | trained).digest == digest
    for change in (dict(rope_theta=5e4), dict(head_dim=32), dict(sliding_window=9), dict(num_experts_per_tok=3)):
        assert read(tmp_path, MIXTRAL | change).digest != digest


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("phimoe", dict(router_jitter_noise=0.2)),
        ("phimoe", dict(rope_scaling=dict(tiny_configs.PHI["rope_scaling"], short_factor=[1.0] * 8))),
        ("hunyuan_v1_moe", dict(rope_scaling=dict(tiny_configs.NTK_ALPHA, alpha=50.0))),
    ],
)
def test_the_digest_follows_what_only_one_family_reads(tmp_path, family, change):
    fields = tiny_configs.BASE | checkpoints.FAMILIES[family] | dict(model_type=family)
    assert read(tmp_path, fields).digest != read(tmp_path, fields | change).digest


def test_longrope_is_served_up_to_its_original_context(checkpoint):
    config = ModelConfig.read(Source(str(checkpoint("phimoe"))))
    assert config.max_model_len(None) == 1024
    with pytest.raises(SetupError, match="context is 1024 tokens"):
        config.max_model_len(1025)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(model_type="gpt2"), "'gpt2' is not served: choose a model of .*mixtral"),
        (dict(model_type="llama4"), "'llama4' is not served, since it would need chunked attention"),
        (dict(model_type="mistral3", text_config=dict(model_type="gpt2")), "'gpt2' is not served"),
        (dict(model_type="glm_moe_dsa", indexer_types=["shared"] * 8), "first indexed layer .* shares an indexer"),
        (dict(model_type="gemma4", use_bidirectional_attention="all"), "`use_bidirectional_attention` 'all'"),
        (dict(model_type="nemotron_h", time_step_limit=[0.1, 9.0]), r"`time_step_limit` \[0.1, 9.0\] is not served"),
        (dict(model_type=None), "no `model_type`"),
        (dict(model_type="deepseek_v2", topk_method="noaux_tc"), "`topk_method` 'noaux_tc'"),
        (dict(model_type="deepseek_v2", topk_method="group_limited_greedy", n_group=3, topk_group=1), "`n_group`"),
        (dict(model_type="phimoe", num_experts_per_tok=3), "`num_experts_per_tok` 3 is not served"),
        (dict(model_type="hunyuan_v1_moe", num_experts_per_tok=[2, 1] * 4), "different numbers of experts"),
        (dict(model_type="hunyuan_v1_moe", num_local_experts=[8] * 8), "`num_experts` in config.json is a list"),
        (dict(rope_scaling=tiny_configs.NTK_ALPHA), "rope type 'dynamic'"),
        (dict(rope_scaling=dict(type="dynamic", factor=2.0)), "rope type 'dynamic'"),
        (dict(rope_scaling=dict(factor=2.0)), "add `rope_type`"),
        (dict(rope_theta=float("inf")), "`rope_theta` in config.json is inf"),
        (dict(rope_theta="N/A"), "`rope_theta` in config.json is 'N/A'"),
        (dict(hidden_size="64"), "not valid .*hidden_size"),
        (dict(hidden_size=64.5), "not valid .*hidden_size"),
        (dict(hidden_act="slu"), "config.json .*slu"),
        (dict(num_hidden_layers=0), "`num_hidden_layers`"),
        (dict(num_key_value_heads=3), "`num_key_value_heads`"),
        (dict(num_experts_per_tok=9), "`num_experts_per_tok` .* 1 to 8"),
        (dict(quantization_config=dict(quant_method="hqq", bits=4)), "'hqq' is not served"),
        (dict(quantization_config=dict(load_in_4bit=True)), "'bitsandbytes' is not served"),
        (dict(quantization_config=dict(bits=4, group_size=64)), "'4-bit' is not served"),
        (dict(quantization_config=dict(quantised.BY_CHANNEL, transform_config={"a": 1})), "with transforms"),
        (dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128])), r"block size \[128\]"),
        (dict(quantization_config="fp8"), "`quantization_config` in config.json is not valid"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL | change))
    with pytest.raises(SetupError, match=message):
        hops.load(tmp_path)


WINDOW = dict(use_sliding_window=True, sliding_window=9, max_window_layers=2)
STRAYS = dict(clip_qkv=0.5, logits_scaling=3.0, embedding_multiplier=2.0, num_experts=4)  # not options of llama
LINEAR_ROPE = dict(rope_scaling=dict(rope_type="linear", factor=3.0))
OPTIONS = [
    ("qwen3_moe", dict(WINDOW, mlp_only_layers=[1], attention_bias=True, norm_topk_prob=False)),
    ("qwen3_moe", dict(WINDOW, use_sliding_window=False, decoder_sparse_step=2, num_experts_per_tok=1)),
    ("qwen2_moe", dict(WINDOW, norm_topk_prob=True, qkv_bias=False, mlp_only_layers=[3])),
    ("qwen2", dict(WINDOW, rope_scaling=tiny_configs.YARN)),
    ("qwen3", dict(WINDOW, attention_bias=True)),
    ("qwen3_next", dict(norm_topk_prob=False, mlp_only_layers=[0], attention_bias=True, linear_conv_kernel_dim=2)),
    ("qwen3_5_moe", dict(attention_bias=True, full_attention_interval=2, linear_value_head_dim=32, per_expert=True)),
    ("olmoe", dict(clip_qkv=0.8, attention_bias=True, norm_topk_prob=True, num_key_value_heads=2)),
    ("mixtral", dict(LINEAR_ROPE, sliding_window=9, head_dim=32, router_jitter_noise=0.1)),
    ("mistral", dict(head_dim=16, sliding_window=9, layer_types=["sliding_attention", "full_attention"] * 2)),
    ("llama", dict(STRAYS, attention_bias=True, mlp_bias=True, head_dim=32)),
    ("granitemoe", dict(attention_bias=True, tie_word_embeddings=False)),
    ("deepseek_v3", dict(rope_interleave=False, attention_bias=True, norm_topk_prob=False, n_shared_experts=2)),
    ("deepseek_v3", dict(n_shared_experts=0, first_k_dense_replace=0, n_group=4, topk_group=2, v_head_dim=32)),
    ("deepseek_v2", dict(q_lora_rank=None, mlp_bias=True, n_group=4, topk_group=1)),
    ("glm4_moe", dict(use_qk_norm=False, n_group=2, topk_group=1, n_shared_experts=0)),
    ("glm4_moe_lite", dict(rope_interleave=False, mlp_layer_types=["sparse", "dense"] * 2)),
    ("gpt_oss", dict(attention_bias=False, swiglu_limit=0.7, swiglu_alpha=1.2)),
    ("kimi_k2", dict(attention_bias=True)),
    ("granitemoeshared", dict(shared_intermediate_size=0)),
    ("exaone_moe", dict(sliding_window_pattern=4, norm_topk_prob=False, num_shared_experts=2)),
    ("minicpm5_moe", dict(attention_bias=True, n_group=4, topk_group=2, n_shared_experts=0, norm_topk_prob=False)),
    ("hy_v3", dict(mlp_bias=True, attention_bias=True, num_shared_experts=2)),
]


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("family", "options"), OPTIONS, ids=[family for family, _ in OPTIONS])
def test_options_reach_both_backends(tmp_path, family, options):
    folder = write_checkpoint(tmp_path, *build(family, num_hidden_layers=4, **options))
    for backend in BACKENDS:
        shard = hops.load(folder, backend=backend)
        assert not shard.runner.backend.fallbacks
        hops.assert_like_transformers(folder, [(shard, (0, 3))], PROMPTS[:1], count=3, chunk=16)


FALLBACK_OPTIONS = {
    "ernie4_5_moe": dict(use_bias=True, moe_num_shared_experts=0, moe_layer_interval=2),
    "flex_olmo": dict(attention_bias=True, norm_topk_prob=True),
    "hunyuan_v1_moe": dict(attention_bias=True, moe_topk=3, rope_scaling=None),
    "phimoe": dict(sliding_window=9, rope_scaling=None),
}


@pytest.mark.parametrize("family", sample(FALLBACK_OPTIONS, ["phimoe"]))
def test_options_reach_the_parts_that_fall_back(tmp_path, family):
    folder = write_checkpoint(tmp_path, *build(family, num_hidden_layers=4, **FALLBACK_OPTIONS[family]))
    shard = hops.load(folder)
    assert_fallbacks(shard.runner.backend, family)
    hops.assert_like_transformers(folder, [(shard, (0, 3))], PROMPTS[:1], count=3, chunk=16)


@pytest.mark.parametrize(
    ("family", "options", "told"),
    [
        ("qwen3_moe", dict(hidden_act="gelu"), "Qwen3MoeSparseMoeBlock: its activation is GELU"),
        ("llama", dict(head_dim=24), "LlamaAttention: a width of 24"),
        ("deepseek_v3", dict(kv_lora_rank=24), "DeepseekV3Attention: a width of 24"),
        ("qwen3_5", dict(hidden_act="gelu"), "Qwen3_5GatedDeltaNet: its activation is gelu"),
    ],
)
def test_a_block_without_a_kernel_falls_back_and_the_log_says_which(tmp_path, caplog, family, options, told):
    folder = write_checkpoint(tmp_path, *build(family, num_hidden_layers=4, **options))
    with caplog.at_level(logging.WARNING, "lapstrake"):
        shard = hops.load(folder)
    assert f"transformers' own {told}" in caplog.text
    hops.assert_like_transformers(folder, [(shard, (0, 3))], PROMPTS[:1], count=3, chunk=16)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("qwen3_5_moe", "auto", marks=pytest.mark.exhaustive),  # tests/test_precision.py has it
        ("granitemoe", "float16"),
        ("deepseek_v3-fp8", "auto"),
        ("gpt_oss-mxfp4", "auto"),
    ],
)
def test_half_precision_stays_near_float32(checkpoint, name, dtype, backend):
    shard = hops.load(checkpoint(name), dtype=dtype, backend=backend)
    expected = "bfloat16" if dtype == "auto" else dtype
    assert shard.info.dtype == expected
    assert shard.model.module.lm_head.weight.dtype == getattr(torch, expected)
    truth = oracle.greedy(checkpoint(name + quantised.PLAIN if "-" in name else name), PROMPTS[0], 1)
    (run,) = hops.generate([(shard, (0, 7))], PROMPTS[:1], 1, forced=truth.experts)  # rounding may flip near-ties
    assert run.logprobs[0] == pytest.approx(truth.logprobs[-1, run.output_tokens[0]], abs=0.1)
    assert run.logprobs[0] == pytest.approx(truth.chosen()[0], abs=0.2)

"""NVFP4, MXFP4, MXFP8, compressed-tensors' integers, GPTQ and AWQ, against transformers on the unpacked weights."""

import json
import shutil
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import torch

from lapstrake.cli import main
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.formats import GroupedWeight
from shards.checkpoint.quant_config import quantization_of
from shards.checkpoint.source import Source
from shards.checkpoint.tensors import Checkpoint
from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights
from shards.protocol.options import ShardOptions
from shards.runtime.shard import plan_range
from tests import hops, oracle, packers
from tests.cases import sample
from tests.checkpoints import shortened, write_checkpoint
from tests.packers import AUTO_ROUND, AWQ, CASES, GPTQ
from tests.test_families import BACKENDS, PROMPTS
from tests.test_loading import trained

ON_THE_KERNELS = ["modelopt mixed", "gptq act-order"]  # each encoding compiles a microkernel
DISTINCT = ["modelopt nvfp4", "fp4 beside fp8", "minimax mxfp8", "compressed nvfp4", "kimi w4a16", "w4a16 beside w8a16"]
DISTINCT += ["gptq", "gptq v2 int8", "gptq dynamic", "awq", "modelopt weights only", "auto-round"]
WIDENED = ["gptq dynamic", "auto-round"]  # matrices that share a product take the most bits and the smallest group
EXPERT = "model.layers.1.mlp.experts.2.down_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folders of a case and of its twin."""
    return cache(lambda name: packers.write_case(tmp_path_factory.mktemp("format"), name))


def read(folder):
    return ModelConfig.read(Source(str(folder)))


@pytest.mark.parametrize(
    ("name", "backend"),
    sample(product(CASES, BACKENDS), [*product(ON_THE_KERNELS, ["auto"]), *product(DISTINCT, ["transformers"])]),
)
def test_a_format_equals_transformers_and_stays_compressed(written, name, backend):
    folder, plain = written(name)
    shard = hops.load(folder, backend=backend)
    assert not shard.runner.backend.fallbacks
    hops.assert_like_transformers(plain, [(shard, (0, 1))], PROMPTS[:2], count=2, chunk=16)

    assert shard.info.quantization == CASES[name][1]
    plan = plan_range(read(folder), ShardOptions(str(folder), dtype="float32"))
    assert plan.model.weight_bytes == shard.info.weight_bytes
    for key, sources in plan.sources.items():
        if not sources[0].quantized or key.endswith(("kv_b_proj.weight", "o_a_proj.weight")):
            continue
        held = sum(buffer.nbytes for buffer in shard.model.module.get_submodule(key).buffers())
        on_disk = sum(plan.checkpoint.locate(each).nbytes for source in sources for each in source.keys)
        assert held < (2.4 if name in WIDENED else 1.2) * on_disk, key


@pytest.mark.parametrize("name", sample(CASES, []))
def test_bfloat16_diverges_no_more_than_on_the_unpacked_weights(written, name):
    """There the CPU's kernels round activations: to int16, or for FP8 on AMD to bfloat16.

    It compares medians, since a flipped near-tie between experts, on either side, would dominate a mean.
    """
    folder, plain = written(name)
    prompts = [oracle.prompt(128, seed) for seed in range(8)]
    true = [oracle.forward(oracle.load(str(plain)), prompt)[0] for prompt in prompts]
    packed, unpacked = (
        [oracle.divergences(each, hops.distributions(shard, prompt)) for each, prompt in zip(true, prompts)]
        for shard in (hops.load(folder, dtype="bfloat16"), hops.load(plain, dtype="bfloat16"))
    )
    assert np.median(packed) < 1.25 * np.median(unpacked)


@pytest.mark.parametrize("name", sample(CASES, ["gptq act-order"]))
def test_an_update_reaches_the_kernels_across_a_hand_over(written, tmp_path, name):
    folder, _ = written(name)
    update, twin = packers.write_case(tmp_path, name, trained)
    route = [(hops.load(folder, layers), layers) for layers in ((0, 0), (1, 1))]
    for shard, _ in route:
        shard.load_weights(Weights(1, "new", str(update)))
    hops.assert_like_transformers(twin, route, PROMPTS[:1], count=2)


def test_an_update_whose_scales_would_be_rounded_is_refused(written, tmp_path):
    shard = hops.load(written("awq")[0], backend="transformers")
    config, stored, _ = packers.build("qwen3_moe", packers.awq)
    stored[f"{EXPERT}.scales"] = stored[f"{EXPERT}.scales"].float()
    write_checkpoint(tmp_path, dict(config, quantization_config=AWQ), stored)
    with pytest.raises(SetupError, match=f"{EXPERT}.qweight is not stored like the one that it would replace"):
        shard.check_weights(Weights(1, "new", str(tmp_path)))


def test_scales_keep_their_dtype_where_the_plan_could_not_see_it(written, monkeypatch):
    """As for a model on the hub, whose files come only after the plan."""
    folder, _ = written("kimi w4a16")
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "is_local", lambda *_: False)
        plan = plan_range(read(folder), ShardOptions(str(folder)))
    planned = plan.model.weight_bytes
    plan.validate()
    weights = [each for each in plan.model.module.modules() if isinstance(each, GroupedWeight)]
    assert {each.scales.dtype for each in weights} == {torch.bfloat16}
    assert plan.model.weight_bytes == planned


def test_matrices_that_share_a_product_with_unquantised_ones_are_expanded(tmp_path, caplog):
    packer = packers.by_pattern({"k_proj|layers.1.mlp.experts.5.up": None, "": packers.awq})
    folder, plain = packers.write(tmp_path, "qwen3_moe", packer, AWQ)
    shard = hops.load(folder, backend="transformers")
    assert "and 4 more matrices are held in torch.float32" in caplog.text
    hops.assert_like_transformers(plain, [(shard, (0, 1))], PROMPTS[:1], count=2)


def test_a_group_without_a_kernel_falls_back(tmp_path):
    packer = packers.by_pattern({"experts": partial(packers.gptq, group=24)})
    folder, plain = packers.write(tmp_path, "qwen3_moe", packer, dict(GPTQ, group_size=24))
    shard = hops.load(folder)
    (fallback,) = shard.runner.backend.fallbacks
    assert fallback.endswith("24 is not a multiple of 16")
    hops.assert_like_transformers(plain, [(shard, (0, 1))], PROMPTS[:1], count=2)


def test_fp4_may_have_safetensors_own_dtype(tmp_path):
    def as_fp4(module, weight):
        stored, values = packers.deepseek_fp4(module, weight)
        return dict(stored, weight=stored["weight"].view(torch.float4_e2m1fn_x2)), values

    folder, plain = packers.write(tmp_path, "llama", as_fp4, dict(quant_method="mxfp4"))
    hops.assert_like_transformers(plain, [(hops.load(folder, backend="transformers"), (0, 1))], PROMPTS[:1], count=2)


@pytest.mark.parametrize(
    ("pack", "scheme"),
    [
        (packers.modelopt_nvfp4, packers.NVFP4),
        (packers.compressed("pack-quantized", packers.W4A16_EXPERTS), packers.compressed_config(packers.W4A16_EXPERTS)),
    ],
)
def test_a_tensor_may_hold_all_experts(tmp_path, pack, scheme):
    """As in Step 3.7, which has one for gate and one for up."""
    config, plain = shortened("step3p7", **packers.SIZES)
    stored = dict(plain)
    for key in [key for key, tensor in plain.items() if tensor.ndim == 3]:
        module = key.removesuffix(".weight")
        tensors, values = zip(*(pack(module, matrix) for matrix in stored.pop(key)))
        stored |= {f"{module}.{name}": torch.stack([each[name] for each in tensors]) for name in tensors[0]}
        plain[key] = torch.stack(values)
    folder = write_checkpoint(tmp_path / "packed", dict(config, quantization_config=scheme), stored)
    shard = hops.load(folder, backend="transformers")
    assert {type(experts.weight) for _, experts in shard.model.expert_matrices()} == {GroupedWeight}
    twin = write_checkpoint(tmp_path / "plain", config, plain)
    hops.assert_like_transformers(twin, [(shard, (0, 1))], PROMPTS[:1], count=2)


def test_a_first_format_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    def positive(tensors):
        tensors[f"{EXPERT}.weight"][::3].abs_()
        return tensors

    packer = partial(packers.gptq, sym=False)
    folder, plain = packers.write(tmp_path, "qwen3_moe", packer, dict(GPTQ, sym=False), positive)
    held = hops.load(folder, (1, 1), backend="transformers").model.layers[1].mlp.experts.down_proj
    assert (held.view().zero_points[2, ::3] == 0).all()
    assert torch.equal(held.dequantize(2), Checkpoint(Source(str(plain))).read(f"{EXPERT}.weight"))


@pytest.mark.parametrize(
    ("name", "stub", "file", "fields"),
    [
        ("gptq", None, "quantize_config.json", dict(bits=4, group_size=32, sym=True, damp_percent=0.01)),
        ("awq", None, "quant_config.json", dict(w_bit=4, q_group_size=32, zero_point=True, version="GEMM")),
        ("modelopt nvfp4", None, "hf_quant_config.json", dict(quantization=dict(quant_algo="NVFP4", group_size=16))),
        ("modelopt mixed", dict(quant_algo="MIXED_PRECISION"), "hf_quant_config.json", CASES["modelopt mixed"][3]),
    ],
)
def test_a_tools_own_file_names_the_format(written, tmp_path, name, stub, file, fields):
    folder = shutil.copytree(written(name)[0], tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(dict(config, quantization_config=stub)))
    with pytest.raises(SetupError, match="with scales, which does not fit the model's quantisation"):
        hops.load(folder)
    (folder / file).write_text(json.dumps(fields), encoding="utf-8-sig")
    assert read(folder).quantization == read(written(name)[0]).quantization


def test_check_and_plan_name_the_format(written, tmp_path, capsys):
    folder = str(written("modelopt mixed")[0])
    args = dict(model=folder, shards=[dict(layers="0-1", device="cpu")])
    config = tmp_path / "serve.yaml"
    config.write_text(json.dumps(dict(applications=[dict(name="a", import_path="lapstrake:build", args=args)])))
    for command in (["check", str(config)], ["plan", folder, "--device", "cpu:8GiB"]):
        assert main(command) == 0
        assert "2 layers in bfloat16 and fp8+nvfp4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "same"),
    [
        (dict(sym=False), dict(GPTQ, sym=False)),
        (dict(packing_format="auto_round:gptqmodel"), dict(GPTQ, checkpoint_format="gptq_v2")),
        (dict(packing_format="auto_round:auto_awq", sym=False), AWQ),
        (dict(packing_format="auto_round:llm_compressor", data_type="nv_fp", group_size=16), packers.NVFP4),
        (dict(packing_format="auto_round:llm_compressor", data_type="mx_fp"), dict(quant_method="mxfp4")),
        (dict(packing_format="auto_round:llm_compressor", data_type="mx_fp", bits=8), dict(quant_method="mxfp8")),
    ],
)
def test_auto_round_packs_as_another_tool_does(fields, same):
    assert quantization_of(AUTO_ROUND | fields) == quantization_of(same)


@pytest.mark.parametrize(
    "leaves",
    [
        ["0.down_proj.weight_packed", "0.down_proj.weight_scale"],  # llm-compressor's
        ["down_proj", "down_proj_weight_scale"],  # ModelOpt's
    ],
)
def test_gpt_oss_in_another_tools_layout_is_refused_by_name(tmp_path, leaves):
    config, tensors = shortened("gpt_oss")
    del tensors["model.layers.0.mlp.experts.down_proj"]
    tensors |= {f"model.layers.0.mlp.experts.{leaf}": torch.zeros(8, dtype=torch.uint8) for leaf in leaves}
    write_checkpoint(tmp_path, dict(config, quantization_config=packers.NVFP4), tensors)
    with pytest.raises(SetupError, match="nvfp4 experts are not served for gpt_oss"):
        hops.load(tmp_path)


def test_quantised_weights_are_not_quantised_again(written):
    with pytest.raises(SetupError, match="a quantisation of its own"):
        hops.load(written("awq")[0], quantization="int8")


@cache
def tensors_of(name):
    family, _, packer, scheme = CASES[name]
    config, stored, _ = packers.build(family, packers.by_pattern({EXPERT.replace("2", "."): packer}))
    return config, scheme, stored


@pytest.mark.parametrize(
    ("name", "fields", "leaf", "change", "message"),
    [
        (
            "awq",
            dict(group_size=64),
            "scales",
            None,
            r"scales has shape \[6, 128\], but config.json implies \[3, 128\]",
        ),
        ("awq", dict(quant_method="gptq"), "scales", None, "qweight has shape"),
        ("awq", {}, "qzeros", lambda _: None, "qweight lacks the zero points of awq-int4 in groups of 32"),
        ("awq", {}, "scales", lambda _: None, "qweight is torch.int32 without scales"),
        ("awq", {}, "scales", lambda scales: scales / 0, "scales is not finite"),
        ("gptq", dict(bits=8), "scales", None, "qweight has shape"),
        ("gptq", dict(checkpoint_format="gptq_v2"), "scales", None, "correct `sym` or `checkpoint_format`"),
        ("gptq", {}, "g_idx", lambda groups: groups.flip(0), "g_idx reorders the columns: set `desc_act`"),
        ("gptq", dict(desc_act=True), "g_idx", lambda groups: groups * 99, "does not give each group 32 columns"),
        ("gptq", {}, "bias", lambda bias: bias + 1, "bias has no place in the model"),
        ("compressed nvfp4", {}, "weight_global_scale", lambda _: None, "lacks the second scale of nvfp4"),
        ("compressed nvfp4", {}, "weight_global_scale", torch.zeros_like, "weight_global_scale is not finite"),
        ("compressed nvfp4", {}, "weight_scale", lambda scales: scales.half(), "holds torch.float16 scales"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, name, fields, leaf, change, message):
    config, scheme, stored = tensors_of(name)
    key = f"{EXPERT}.{leaf}"
    changed = stored | {key: change(stored[key])} if change else stored
    tensors = {key: tensor for key, tensor in changed.items() if tensor is not None}
    write_checkpoint(tmp_path, dict(config, quantization_config=scheme | fields), tensors)
    with pytest.raises(SetupError, match=message):
        hops.load(tmp_path, (1, 1), backend="transformers")


def compressed(**weights):
    return dict(quant_method="compressed-tensors", config_groups=dict(group_0=dict(weights=weights)))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (dict(GPTQ, bits=3), "'3-bit gptq' is not served"),
        (dict(GPTQ, dynamic={"+:.*": dict(bits=2)}), "'2-bit gptq' is not served"),
        (dict(GPTQ, checkpoint_format="marlin"), "'gptq in the format marlin' is not served"),
        (dict(GPTQ, rotation="hadamard"), "'gptq with rotation' is not served"),
        (dict(GPTQ, pack_dtype="int16"), "'gptq packed in int16' is not served"),
        (dict(GPTQ, dynamic={"(": {}}), "not valid .*unterminated"),
        (dict(GPTQ, group_size=0), "the group size 0 is neither"),
        (dict(GPTQ, bits="4"), "`bits` is '4'"),
        (dict(GPTQ, sym="false"), "`sym` is 'false'"),
        (dict(quant_method="gptq", bits=4), "has no `group_size`"),
        (dict(AWQ, version="GEMV"), "'awq in the format gemv' is not served"),
        (dict(AUTO_ROUND, bits=2), "'2-bit gptq' is not served"),
        (
            dict(AUTO_ROUND, extra_config={"attn": dict(data_type="mx_int")}),
            "'auto-round mx_int4 packed as auto_round:",
        ),
        (dict(AUTO_ROUND, packing_format="auto_round:mlx"), "'auto-round int4 packed as auto_round:mlx' is not served"),
        (dict(AUTO_ROUND, packing_format=None), "`packing_format` is None"),
        (dict(AUTO_ROUND, rotation_config=dict(block_size=32)), "'auto-round with rotation_config' is not served"),
        (dict(AUTO_ROUND, extra_config={"(": {}}), "not valid .*unterminated"),
        (dict(quant_method="modelopt", quant_algo="NVFP4_AWQ"), "'NVFP4_AWQ' is not served"),
        (packers.modelopt_mixed({"lm_head": "W4A16_AWQ"}), "'W4A16_AWQ' is not served"),
        (compressed(type="int", num_bits=3, group_size=32), "'compressed-tensors int3 per group' is not served"),
        (compressed(type="float", num_bits=8, symmetric=False), "asymmetric float8 per channel' is not served"),
        (dict(compressed(num_bits=4), sparsity_config=dict(format="sparse-24-bitmask")), "with sparsity"),
    ],
)
def test_a_scheme_that_is_not_served_is_named(tmp_path, scheme, message):
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="mixtral", quantization_config=scheme)))
    with pytest.raises(SetupError, match=message):
        read(tmp_path)

"""Quantises a checkpoint as each tool's manual does it: `python exports.py SOURCE FOLDER TOOL RECIPE`.

It imports nothing of the project, so it can run in another environment. It writes the tool's export under FOLDER, and
`truth.npz` with a prompt and the tool's own logprobs for it, with the weights quantised and the activations not.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

TOKENS = torch.randint(256, (9, 64), generator=torch.Generator().manual_seed(0))
PROMPT, CALIBRATION = TOKENS[:1], TOKENS[1:]
SAMPLES = [dict(input_ids=row.tolist(), attention_mask=[1] * len(row)) for row in CALIBRATION]


def class_of(source):
    is_multimodal = "vision_config" in (source / "config.json").read_text()
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


@torch.no_grad()
def logprobs(model):
    return model(PROMPT, use_cache=False).logits[0].float().log_softmax(-1).numpy()


def llm_compressor(source, folder, recipe):
    """A recipe is a preset's name, or "mixed"."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers.quantization import QuantizationModifier

    with load_quantizable_moe(class_of(source)):
        model = class_of(source).from_pretrained(source, dtype=torch.bfloat16)
    mixed = {"W8A16": "re:.*[qkvo]_proj$", "W4A16": "re:.*experts.*(gate|up)_proj$", "W4A16_ASYM": "re:.*down_proj$"}
    presets = mixed if recipe == "mixed" else {recipe: "Linear"}
    modifier = QuantizationModifier(
        config_groups={name: preset_name_to_scheme(name, [target]) for name, target in presets.items()},
        ignore=["lm_head", r"re:.*[._]gate$", "re:.*(router|visual|vision)", "re:.*in_proj_(a|b|ba)$"],
    )
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(source),
        recipe=modifier,
        dataset=Dataset.from_list(SAMPLES),
        num_calibration_samples=len(SAMPLES),
    )
    schemes = {each: each.quantization_scheme for each in model.modules() if hasattr(each, "quantization_scheme")}
    for module, scheme in schemes.items():
        module.quantization_scheme = scheme.model_copy(update=dict(input_activations=None))
    truth = logprobs(model)
    for module, scheme in schemes.items():
        module.quantization_scheme = scheme
    model.save_pretrained(folder, save_compressed=True)
    return truth


def modelopt(source, folder, recipe):
    """A recipe is a config's name without `_CFG`. It simulates FP4 and MXFP8 only on a GPU, so those have no truth."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = class_of(source).from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, getattr(mtq, f"{recipe}_CFG"), lambda model: model(CALIBRATION, use_cache=False))
    truth = None
    if recipe.startswith(("FP8", "INT8")):
        simulated = copy.deepcopy(model)
        mtq.disable_quantizer(simulated, "*input_quantizer")
        truth = logprobs(simulated)
    export_hf_checkpoint(model, export_dir=folder)
    return truth


def gptqmodel(source, folder, recipe):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    options = {
        "default": {},
        "act-order": dict(desc_act=True, act_group_aware=False, sym=False),
        "dynamic": dict(dynamic={r".*[qkvo]_proj": dict(bits=8), r".*down_proj": dict(group_size=64)}),
    }
    config = QuantizeConfig(bits=4, group_size=32, device="cpu", offload_to_disk=False, **options[recipe])
    model = GPTQModel.load(str(source), config)
    model.quantize(SAMPLES)
    model.save(str(folder))
    return logprobs(GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH).model)


def auto_round(source, folder, recipe):
    """A recipe is a scheme's name, "mixed" or "asymmetric", and may have a format after a space."""
    from auto_round import AutoRound

    scheme, _, format = recipe.partition(" ")
    changes = {"self_attn": dict(bits=8), "down_proj": dict(group_size=32), "lm_head": dict(bits=8)}
    options = {"mixed": dict(layer_config=changes), "asymmetric": dict(sym=False)}.get(scheme, dict(scheme=scheme))
    samples = [dict(input_ids=row[None], attention_mask=torch.ones_like(row[None])) for row in CALIBRATION]
    options |= dict(dataset=samples, nsamples=len(samples), seqlen=CALIBRATION.shape[1], batch_size=1)
    options |= dict(iters=0, disable_opt_rtn=True, device_map="cpu")

    def tool():
        model = class_of(source).from_pretrained(source, dtype=torch.bfloat16)
        return AutoRound(model, AutoTokenizer.from_pretrained(source), **options)

    tool().quantize_and_save(str(folder), format=format or "auto_round")
    model, _ = tool().quantize()  # once more, since saving packs the layers
    for name, module in list(model.named_modules()):
        if hasattr(module, "orig_layer"):  # a wrapper that quantises activations
            model.set_submodule(name, module.orig_layer)
    return logprobs(model)


if __name__ == "__main__":
    source, folder, tool, recipe = sys.argv[1:]
    truth = globals()[tool](Path(source), Path(folder), recipe)
    np.savez(Path(folder, "truth.npz"), prompt=PROMPT[0], **({} if truth is None else dict(logprobs=truth)))

"""Published models' shapes with generated weights, made on the device: no download, and no disk."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from shards.checkpoint.families import FAMILIES, family_name
from shards.checkpoint.tensors import StoredTensor
from shards.model.layer_range import LayerRange
from shards.protocol.options import ExpertsSetting
from tests.shapes import MODELS, Shapes, empty_range

__all__ = ["MODELS", "Shapes"]
SMALL = dict(
    hidden_size=256,
    num_hidden_layers=4,
    num_experts=16,
    n_routed_experts=32,
    moe_intermediate_size=128,
    q_lora_rank=128,
    vocab_size=512,
)


def shrunk(shapes: Shapes) -> Shapes:
    """For a rehearsal: the same kinds of layer, at a size that a CPU runs in seconds."""
    return shapes._replace(fields={name: SMALL.get(name, value) for name, value in shapes.fields.items()})


def generated_range(shapes: Shapes, dtype: str, device: torch.device, experts: ExpertsSetting = 0) -> LayerRange:
    model = empty_range(shapes, dtype)
    model.keep_experts_on_host(experts)
    model.allocate(device)
    _fill(model.tensors(), model.config.family.centred_norm)
    for table in model.tables.values():
        rows = torch.randn(table.weight.shape).half()
        with tempfile.NamedTemporaryFile() as file:  # the mapping outlives the name
            rows.numpy().tofile(file.name)
            table.attach([StoredTensor(Path(file.name), 0, rows.dtype, tuple(rows.shape))], scale=1.0)
    return model


def generated_peer(shapes: Shapes, dtype: str, device: torch.device) -> PreTrainedModel:
    """transformers' model of the same shapes. Its experts are not compressed."""
    with device:
        config = AutoConfig.for_model(shapes.model_type, **shapes.fields)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    _fill(model.state_dict(), FAMILIES[family_name(shapes.model_type)].centred_norm)
    return model


def peer_over(model: LayerRange, shapes: Shapes) -> PreTrainedModel:
    """transformers' model on the very tensors of a whole range, loaded as it would load them from a checkpoint."""
    tensors = model.module.state_dict()
    tensors |= {key: table(torch.arange(len(table.weight))) for key, table in model.tables.items()}
    config = AutoConfig.for_model(shapes.model_type, **shapes.fields)
    return type(model.module).from_pretrained(None, config=config, state_dict=tensors, dtype=model.dtype)


def _fill(tensors: dict[str, Tensor], centred_norms: bool) -> None:
    """Layers add little to the embeddings, so tokens stay apart and choose their experts evenly: the hardest case."""
    torch.manual_seed(0)
    for key, tensor in tensors.items():
        if key.endswith(".codes"):
            codes = tensor.view(torch.uint8).random_()
            if tensor.dtype != torch.uint8:
                codes &= 0xBF  # an FP8 below 2, and no NaN
        elif key.endswith(".scales"):
            tensor.fill_(118 if tensor.dtype == torch.uint8 else 0.02)
        elif not tensor.is_floating_point():  # it follows from the config
            continue
        elif "norm" in key and key.endswith(".weight"):
            tensor.fill_(0 if centred_norms and "linear_attn" not in key else 1)
        elif key.endswith(("scale", "scalar")):
            tensor.fill_(1)
        elif ".experts." in key and tensor.is_cpu:  # drawing every value would take a CPU minutes
            tensor[1:] = tensor[0].normal_(0, 0.01)
        else:
            tensor.normal_(0, 1 if "embed" in key or "conv1d" in key else 0.01)

"""Checkpoints on which a router's precision alone decides the experts, whatever the dtype of the rest.

Rounded activations flip near-ties too, which would hide a rounded router. So here every router's input is exact:
embeddings are 1 or -1, norms keep them so, and the blocks add nothing to them.
"""

import numpy as np
import torch

from shards.checkpoint.families import FAMILIES
from tests import checkpoints, hops, oracle

COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
DENSE = ["gemma4_small", *(name for name, fields in checkpoints.FAMILIES.items() if not set(COUNTS) & set(fields))]
# In the others, a router's input is not exact: PhiMoE's LayerNorm subtracts the mean, and new designs mix streams.
ROUTED = [name for name, family in FAMILIES.items() if family.plain and name not in (*DENSE, "phimoe")]


def write_probe(folder, family, seed=0, **changes):
    experts = {name: 16 for name in COUNTS if name in checkpoints.FAMILIES[family]}
    config, tensors = checkpoints.shortened(family, **experts, **changes)
    centred = checkpoints.has_centred_norms(family)
    tensors = checkpoints.with_float32_routers(tensors, seed)
    for key, tensor in tensors.items():
        if key.endswith("embed_tokens.weight"):
            tensors[key] = torch.where(tensor < 0, -1, 1).to(tensor.dtype)
        elif key.endswith("post_attention_layernorm.weight"):
            tensors[key] = torch.full_like(tensor, 0 if centred else 1)
        elif any(part in key for part in ("o_proj", "out_proj", "down_proj", ".w2.", "output_linear")):
            tensors[key] = torch.zeros_like(tensor)
        elif checkpoints.is_router(key) and tensor.ndim == 2:
            # All experts share most of their row, so they differ in the bits that bfloat16 lacks.
            tensors[key] = tensor[0] + tensor / 64
    return checkpoints.write_checkpoint(folder, config, tensors)


def assert_routes_like_float32(folder, shard, tokens=64):
    prompt = oracle.prompt(tokens)
    (run,) = hops.generate([(shard, (0, 1))], [prompt], 1)
    _, expected = oracle.forward(oracle.load(str(folder)), prompt)
    np.testing.assert_array_equal(np.sort(run.experts), expected)

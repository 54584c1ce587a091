"""vLLM in this process, as a peer of `benchmarks.gpu`."""

import os
import tempfile
import time

import numpy as np
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from tests.shapes import Shapes

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


class Vllm:
    def __init__(self, model: str | Shapes, dtype: str, length: int, streams: int, step_tokens: int) -> None:
        """For shapes, vLLM draws weights of its own, with which tokens may choose fewer experts than with ours."""
        os.environ.update(ENVIRONMENT)
        from vllm import LLM

        with tempfile.TemporaryDirectory() as folder:
            if not isinstance(model, str):
                config = AutoConfig.for_model(model.model_type, **model.fields)
                config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
                config.save_pretrained(folder)
            self.engine = LLM(
                model=model if isinstance(model, str) else folder,
                load_format="auto" if isinstance(model, str) else "dummy",
                dtype=dtype,
                skip_tokenizer_init=True,
                enable_prefix_caching=False,
                max_model_len=length + 1,
                max_num_seqs=streams,
                max_num_batched_tokens=max(step_tokens, streams),
            )

    def time(self, prompts: np.ndarray, new: int, temperature: float) -> tuple[float, float]:
        """Seconds of the prefill, and of a decode step: the slope from one token to `new` more."""
        prefill = self._seconds(prompts, 1, temperature)
        return prefill, (self._seconds(prompts, 1 + new, temperature) - prefill) / new

    def _seconds(self, prompts: np.ndarray, tokens: int, temperature: float) -> float:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=temperature, max_tokens=tokens, ignore_eos=True, detokenize=False)
        began = time.perf_counter()
        self.engine.generate([{"prompt_token_ids": ids} for ids in prompts.tolist()], sampling, use_tqdm=False)
        return time.perf_counter() - began

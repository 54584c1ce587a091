"""GRPO on a tiny mixture of experts, which learns to answer a letter with the same letter. It needs no GPU or download.

    python examples/grpo.py

Each step rolls out groups, replays their routing in transformers, takes a gradient step and sends the weights by Gloo.
"""

import argparse
import tempfile

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

import lapstrake
from lapstrake.client import Conversation, collate

LETTERS = "abcdefgh"
PROMPTS = [[0], [1], [2], [3]]
GROUP_SIZE = 8
ANSWER_TOKENS = 4
CLIP = 0.2


def write_model(folder):
    config = Qwen3MoeConfig(
        vocab_size=len(LETTERS),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=48,
        max_position_embeddings=64,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(LETTERS)}, merges=[]))
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def reward(conversation):
    return conversation.turns[-1].tokens.count(conversation.tokens[0]) / ANSWER_TOKENS


def train(model, url, api_key, steps):
    """Yields each step's mean reward, and the largest difference between the trainer's and the rollout's logprobs."""
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    with lapstrake.WeightSender(url, backend="gloo", api_key=api_key) as sender:
        for step in range(steps):
            rollouts = []
            for index, prompt in enumerate(PROMPTS):
                rollouts += Conversation(url, api_key=api_key).sample(
                    prompt, n=GROUP_SIZE, max_new_tokens=ANSWER_TOKENS, sampling_seed=step * len(PROMPTS) + index
                )
            rewards = torch.tensor([reward(each) for each in rollouts]).view(-1, GROUP_SIZE)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
            advantages = advantages.view(-1, 1)

            batch = collate(rollouts)
            tokens = torch.from_numpy(batch.tokens)
            with lapstrake.replay(model, batch.routed_experts):
                logits = model(tokens, attention_mask=torch.from_numpy(batch.attention_mask)).logits
            # The logits at position i predict token i + 1.
            logprobs = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
            log_ratio = logprobs - torch.from_numpy(batch.logprobs)[:, 1:]
            is_sampled = torch.from_numpy(batch.loss_mask)[:, 1:]

            ratio = log_ratio.exp()
            objective = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            (-objective[is_sampled].mean()).backward()
            optimizer.step()
            sender.send(model.state_dict(), version=step + 1)
            yield rewards.mean().item(), log_ratio[is_sampled].abs().max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        shards = [{"layers": layer, "device": "cpu", "cache_gib": 0.02} for layer in ("0", "1")]
        with lapstrake.LLM(folder, shards=shards, dtype="float32", weights_archive=None) as llm:
            for step, (mean_reward, mismatch) in enumerate(train(model, llm.url, llm.api_key, steps)):
                print(f"step {step:2}  reward {mean_reward:.2f}  mismatch {mismatch:.1e}", flush=True)


if __name__ == "__main__":
    main()

"""`lapstrake bench URL`."""

import argparse
import json
import os
from pathlib import Path
from statistics import median

from lapstrake.commands.load_generator import Prompts, Target, Timing, decode_rate, sample_text
from shards.protocol.errors import SetupError

LABELS = {
    "time_to_first_token_s": "time to first token, s",
    "prefill_tokens_per_s": "prefill, tokens/s",
    "decode_tokens_per_s": "decode, tokens/s",
    "overall_tokens_per_s": "output with its prefill, tokens/s",
    "prompt_tokens": "tokens in a prompt",
    "cached_tokens": "of which cached",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="such as http://127.0.0.1:8000; the key comes from LAPSTRAKE_API_KEY")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=128, help="roughly: the text is cut by characters")
    parser.add_argument("--output-tokens", type=int, nargs=2, default=[16, 128], metavar=("SHORT", "LONG"))
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--blocking", action="store_true", help="do not stream")
    parser.add_argument("--text", type=Path, help="a file to cut prompts from; default: Python's language reference")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    short, long = args.output_tokens
    if min(args.concurrency, args.prompt_tokens, args.rounds, short, long - short) < 1:
        raise SetupError("Counts must be at least 1, and the second of --output-tokens above the first.")
    try:
        text = args.text.read_text(errors="replace") if args.text else sample_text()
    except OSError as error:
        raise SetupError(f"--text cannot be read ({error.strerror}): check the path.") from None
    fields = {"temperature": args.temperature, "top_p": args.top_p}
    target = Target(args.url, args.model, os.environ.get("LAPSTRAKE_API_KEY"), not args.blocking, fields)
    prompts = Prompts(text, 4.0)
    trial = prompts.take(4, min(args.prompt_tokens, 128))  # also warms the server up
    prompts.units_per_token = sum(map(len, trial)) / target.run(trial, 2).prompt_tokens

    def timed(max_tokens: int) -> Timing:
        return target.run(prompts.take(args.concurrency, args.prompt_tokens), max_tokens)

    rounds = [(timed(1), timed(short), timed(long)) for _ in range(args.rounds)]
    if any(b.completion_tokens <= a.completion_tokens or b.seconds <= a.seconds for _, a, b in rounds):
        raise SetupError("The longer answers took no more tokens or time: set --output-tokens further apart.")
    results = {
        "time_to_first_token_s": median(median(one.first_token_seconds) for one, _, _ in rounds),
        "prefill_tokens_per_s": median(one.prompt_tokens / one.seconds for one, _, _ in rounds),
        "decode_tokens_per_s": median(decode_rate(a, b) for _, a, b in rounds),
        "overall_tokens_per_s": median(b.completion_tokens / b.seconds for _, _, b in rounds),
        "prompt_tokens": median(one.prompt_tokens / args.concurrency for one, _, _ in rounds),
        "cached_tokens": median(one.cached_tokens / args.concurrency for one, _, _ in rounds),
    }
    lines = [
        f"{LABELS[name]:<36}{value:>10.{3 if name.endswith('token_s') else 1}f}" for name, value in results.items()
    ]
    print(json.dumps(results) if args.json else "\n".join(lines))
    return 0

"""`lapstrake bench URL`."""

import argparse
import json
import os
from pathlib import Path
from statistics import median
from typing import NamedTuple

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


class Round(NamedTuple):
    prefill: Timing  # of one output token
    short: Timing
    long: Timing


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
    target = Target(
        url=args.url,
        model=args.model,
        key=os.environ.get("LAPSTRAKE_API_KEY"),
        stream=not args.blocking,
        fields={"temperature": args.temperature, "top_p": args.top_p},
    )
    # A trial measures the characters in a token, and warms the server up.
    prompts = Prompts(text, units_per_token=4.0)
    trial = prompts.take(count=4, tokens=min(args.prompt_tokens, 128))
    prompts.units_per_token = sum(map(len, trial)) / target.run(trial, max_tokens=2).prompt_tokens

    def timed(max_tokens: int) -> Timing:
        return target.run(prompts.take(args.concurrency, args.prompt_tokens), max_tokens)

    rounds = [Round(prefill=timed(1), short=timed(short), long=timed(long)) for _ in range(args.rounds)]
    results = _medians(rounds, args.concurrency)
    if args.json:
        print(json.dumps(results))
    else:
        for name, value in results.items():
            decimals = 3 if name == "time_to_first_token_s" else 1
            print(f"{LABELS[name]:<36}{value:>10.{decimals}f}")
    return 0


def _medians(rounds: list[Round], concurrency: int) -> dict[str, float]:
    for _, short, long in rounds:
        if long.completion_tokens <= short.completion_tokens or long.seconds <= short.seconds:
            raise SetupError("The longer answers took no more tokens or time: set --output-tokens further apart.")
    prefills = [each.prefill for each in rounds]
    return {
        "time_to_first_token_s": median(median(prefill.first_token_seconds) for prefill in prefills),
        "prefill_tokens_per_s": median(prefill.prompt_tokens / prefill.seconds for prefill in prefills),
        "decode_tokens_per_s": median(decode_rate(each.short, each.long) for each in rounds),
        "overall_tokens_per_s": median(each.long.completion_tokens / each.long.seconds for each in rounds),
        "prompt_tokens": median(prefill.prompt_tokens / concurrency for prefill in prefills),
        "cached_tokens": median(prefill.cached_tokens / concurrency for prefill in prefills),
    }

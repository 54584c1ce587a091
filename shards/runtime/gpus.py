"""Whether torch can use a GPU, and why not. Importing this module loads no torch."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from shards.protocol.errors import SetupError

PROBE_SECONDS = 300
AMD_REASON = "torch is built for AMD_REASON GPUs, on which Lapstrake has not been run"


class GpuUnfit(SetupError):
    """A shard with `device: auto` cannot use its GPU, and should start again on the CPU.

    The message is a clause that follows "since".
    """


class Card(NamedTuple):
    name: str
    free_bytes: int


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """CUDA's rule: a binary (sm_80) runs on later cards of its major version, and PTX (compute_80) on all later."""
    for architecture in architectures:
        if match := re.match(r"(sm|compute)_(\d+)(\d)", architecture):
            built_for = int(match[2]), int(match[3])
            is_ptx = match[1] == "compute"
            if built_for <= capability and (is_ptx or built_for[0] == capability[0]):
                return True
    return False


def why_unusable(index: int = 0, allow_amd: bool = False) -> str | None:
    """None where torch can use the card. Loads the driver, but creates no CUDA context."""
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is built without CUDA"
    if torch.version.hip and not allow_amd:
        return AMD_REASON
    try:
        card = torch.cuda.get_device_properties(index)
    except (RuntimeError, AssertionError) as error:  # no driver, an old driver, or no card
        return f"torch cannot start CUDA {torch.version.cuda or torch.version.hip} ({first_sentence(error)})"
    if not torch.version.hip and not has_kernels((card.major, card.minor), torch.cuda.get_arch_list()):
        return f"this torch has no kernels for the {card.name}, of compute capability {card.major}.{card.minor}"
    return None


def first_sentence(error: BaseException) -> str:
    return re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".")


def probe() -> tuple[list[Card], str]:
    """This machine's cards that torch can use, and the reason if `device: auto` would use none.

    The probe runs in a subprocess, since reading a card's free memory creates a CUDA context for the process's life.
    """
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return [], why_unusable() or ""
    command = [sys.executable, "-P", "-m", "shards.runtime.gpus"]  # -P: a shards.py in the user's folder is not ours
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=PROBE_SECONDS).stdout
    except subprocess.SubprocessError:
        return [], "torch crashed or hung when it looked for GPUs"
    cards, reason = json.loads(output.splitlines()[-1])
    return [Card(*card) for card in cards], reason


def _probe_in_process() -> tuple[list[Card], str]:
    import torch

    cards = []
    reason = ""
    for index in range(max(1, torch.cuda.device_count())):
        if unusable := why_unusable(index, allow_amd=True):
            reason = unusable
            continue
        try:
            free, _ = torch.cuda.mem_get_info(index)
        except RuntimeError as error:  # full, or another process has it in exclusive mode
            reason = f"the GPU takes no further process ({first_sentence(error)})"
        else:
            cards.append(Card(torch.cuda.get_device_name(index), free))
    if not cards:
        return [], reason
    return cards, AMD_REASON if torch.version.hip else ""


if __name__ == "__main__":
    print(json.dumps(_probe_in_process()))

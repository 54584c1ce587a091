"""What the receiving process does: it joins a trainer's groups, and writes each broadcast to a staging folder."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from shards.actor.transfer.bare_nccl import BareNcclGroup, read_unique_id
from shards.actor.transfer.groups import TIMEOUT, TorchGroup, loopback_if
from shards.actor.transfer.staging import file_name, part_of, published, weight_files
from shards.protocol.trainers import Bucket, Group, TensorSpec

FILE_BYTES = 256 << 20  # a file ends with the tensor that takes it past this size


class Groups:
    def __init__(self) -> None:
        self._groups: dict[str, TorchGroup | BareNcclGroup] = {}
        self._pack_bytes: dict[str, int] = {}

    def join(self, group: Group) -> None:
        self.leave(group.name)
        self._groups[group.name] = _connect(group)
        self._pack_bytes[group.name] = group.pack_bytes

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def receive(self, bucket: Bucket, folder: Path) -> None:
        """Each file holds tensors of one layer, so that other nodes can take only theirs."""
        held: dict[str, dict[str, Tensor]] = {}  # by part
        held_bytes = 0
        for name, tensor in self._tensors(bucket):
            held.setdefault(part_of(name), {})[name] = tensor
            held_bytes += tensor.nbytes
            if held_bytes > FILE_BYTES:
                _write(folder, held)
                held = {}
                held_bytes = 0
        _write(folder, held)

    def _tensors(self, bucket: Bucket) -> Iterator[tuple[str, Tensor]]:
        group = self._groups[bucket.group]
        pack_bytes = self._pack_bytes[bucket.group] if bucket.pack_bytes is None else bucket.pack_bytes
        for pack in packs(bucket.tensors, pack_bytes):
            sizes = [spec.nbytes for spec in pack]
            # These bytes are NaN in every float type, so a broadcast that is shorter than announced is refused.
            data = torch.full((sum(sizes),), 0xFF, dtype=torch.uint8, device=group.device)
            group.broadcast(data)
            for spec, piece in zip(pack, data.split(sizes)):
                own = piece.to("cpu", copy=len(pack) > 1)  # aligned, and with no memory in common
                yield spec.name, own.view(getattr(torch, spec.dtype)).view(spec.shape)


def packs(tensors: list[TensorSpec], pack_bytes: int) -> Iterator[list[TensorSpec]]:
    """The tensors of each broadcast."""
    pack: list[TensorSpec] = []
    size = 0
    for spec in tensors:
        pack.append(spec)
        size += spec.nbytes
        if size > pack_bytes or not pack_bytes:
            yield pack
            pack = []
            size = 0
    if pack:
        yield pack


def _connect(group: Group) -> TorchGroup | BareNcclGroup:
    if group.unique_id:
        return BareNcclGroup(group.unique_id, group.rank, group.world_size)
    with loopback_if(group.address):
        store = dist.TCPStore(group.address, group.port, group.world_size, is_master=False, timeout=TIMEOUT)
        if group.is_bare_nccl:
            return BareNcclGroup(read_unique_id(store), group.rank, group.world_size)
        return TorchGroup(store, group.name, group.rank, group.world_size, group.backend)


def _write(folder: Path, parts: dict[str, dict[str, Tensor]]) -> None:
    for number, (part, tensors) in enumerate(parts.items(), start=len(weight_files(folder)) + 1):
        with published(folder / file_name(number, part)) as draft:
            save_file(tensors, draft, metadata={"format": "pt"})

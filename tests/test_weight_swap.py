"""When a worker loads weights, and from where."""

from dataclasses import dataclass

import pytest

from shards.actor.transfer.staging import Staging
from shards.actor.weight_swap import MIXED, WeightSwap
from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights


@dataclass
class Info:
    weights: Weights


class RecordingShard:
    def __init__(self):
        self.info = Info(Weights())
        self.loaded = []  # folders

    def check_weights(self, weights):
        pass

    def load_weights(self, weights):
        if weights.version == "breaks":
            raise OSError("the disk failed")
        self.loaded.append(weights.folder)


def test_the_same_tensors_load_again_only_if_asked_and_their_files_changed(tmp_path):
    shard = RecordingShard()
    swap = WeightSwap(str(tmp_path), Staging(tmp_path))
    renamed = Weights(serial=1, version="renamed")
    swap.hold(shard, renamed, if_changed=True)
    (tmp_path / "model.safetensors").write_bytes(b"new")
    swap.hold(shard, renamed, if_changed=False)
    assert (shard.loaded, shard.info.weights) == ([], renamed)
    for _ in range(2):
        swap.hold(shard, renamed, if_changed=True)
    assert shard.loaded == [None]


def test_the_archive_is_preferred_where_this_machine_sees_it(tmp_path):
    shard = RecordingShard()
    swap = WeightSwap(str(tmp_path), Staging(tmp_path))
    here = str(tmp_path)
    absent = str(tmp_path / "absent")
    swap.hold(shard, Weights(loaded_at=1, folder=absent, archive=here), if_changed=False)
    swap.hold(shard, Weights(loaded_at=2, folder=here, archive=absent), if_changed=False)
    assert shard.loaded == [here, here]
    with pytest.raises(SetupError, match="not on this shard's machine"):
        swap.check(shard, Weights(folder=absent, archive=absent))


def test_a_failed_load_leaves_the_weights_marked_as_mixed(tmp_path):
    shard = RecordingShard()
    with pytest.raises(OSError, match="disk"):
        WeightSwap(str(tmp_path), Staging(tmp_path)).hold(
            shard, Weights(version="breaks", loaded_at=1), if_changed=False
        )
    assert shard.info.weights == MIXED

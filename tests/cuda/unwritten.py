"""Whether a weight in a device's layout holds or saves any memory that was never written."""

import pickle

import torch

from tests.checkpoints.test_unwritten_memory import new_memory_holding


def assert_all_is_written(make):
    def shown(byte):
        with new_memory_holding(byte):
            q = make()
            weights = (q, pickle.loads(pickle.dumps(q)), q.index_select(0, torch.tensor([2, 0])))
            tensors = [*(part for w in weights for part in w._contents.packed.parts), q.codes, q.scale]
            # Whole storages, since that is what an exported program or shared memory holds.
            return [torch.empty(0, dtype=torch.uint8).set_(t.untyped_storage()).tolist() for t in tensors]

    assert shown(0) == shown(0xA5)

"""The copy that a checkpoint is written from."""

import pytest

from mlm_pretrain.models.snapshot import Snapshot
from tests.causal import samples as causal
from tests.models import samples as masked
from tests.models.samples import make_learner, same_tensors, train


def flat(snapshot):
    return {(file, name): tensor for file, named in snapshot.tensor_files.items() for name, tensor in named.items()}


@pytest.mark.parametrize("kind", [masked, causal], ids=["bert", "gpt2"])
def test_a_snapshot_takes_over_the_memory_of_the_last_and_training_leaves_it_alone(tmp_path, kind):
    kind.save_peer(tmp_path)
    learner, records = make_learner(tmp_path), kind.make_records([30, 9])

    def take(replacing=None):
        return Snapshot.of(learner.model, {"state": learner.state_tensors()}, replacing)

    first = take()  # The optimizer has no state yet.
    train(learner, records)
    second = take(first)
    train(learner, records)
    third, fresh = take(second), take()
    train(learner, records)
    assert all(tensor.data_ptr() == flat(second)[key].data_ptr() for key, tensor in flat(third).items())
    assert same_tensors(flat(third), flat(fresh)) and third.plain_files == fresh.plain_files
    assert not same_tensors(flat(third), flat(take()))

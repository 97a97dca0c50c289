"""The names in a release's `mlm_pretrain.__all__`, and what its manual says of the objects that they hand out."""

import pytest

from tests.release.comparing import assert_kept, shape
from tests.release.runs import small_run

pytestmark = pytest.mark.slow


def test_public_names_keep_their_parameters(release, today):
    expected, found = release.ask("signatures"), today.ask("signatures")
    assert set(expected) == {"TrainConfig", "UserError", "load_model", "train"}
    assert_kept(expected, found)
    added = [found[name][parameter] for name in expected for parameter in found[name].keys() - expected[name].keys()]
    assert all("optional" in parameter for parameter in added)


def test_fields_keep_their_types_and_take_the_values_that_they_took(same):
    values = [True, False, -1, 0, 1, 2, 3, 0.5, 1e-9, 10**6, 2**63 - 1, "7", "1e-4", "a/b", "all", ["a", "b=c"]]
    expected = same(lambda version: {"types": version.ask("fields"), "values": version.ask("accepted", values=values)})
    assert set(expected["types"]["gpus"]) == {"<class 'int'>", "all"}
    assert expected["values"]["lr"]["'1e-4'"] == "0.0001"


def test_callbacks_hear_the_same_hooks_and_can_stop_the_run(same, models):
    def scenario(version):
        settings = small_run(models / "bert", steps_per_epoch=3, eval_data=["news=held"], eval_every_steps=4, lr=0.001)
        seen = version.ask("train_with_hooks", settings=settings, stop_at=13)
        counts = {hook: [call["counts"] for call in calls] for hook, calls in seen["calls"].items()}
        counts.pop("on_dataloader_end")  # Replay decides when a shard ends.
        return seen | {"counts": counts, "calls": shape(seen["calls"]), "optimizer": shape(seen["optimizer"])}

    expected = same(scenario)
    assert expected["trainer"] == [0.001, 2, 13] and "/on_batch_end/[]/logs/news_loss: float" in expected["calls"]


def test_train_raises_user_error(same):
    assert "Exception" in same(lambda version: set(version.ask("refusal", settings=small_run("./no-such-model"))))

"""The names in `mlm_pretrain.__all__`, and what the manual says of the objects that they hand out."""

import pytest

from tests.release.comparing import assert_kept, run_folder
from tests.release.runs import small_run

pytestmark = pytest.mark.slow


def test_public_names_keep_their_parameters_and_defaults(released, today):
    expected, found = released.ask("signatures"), today.ask("signatures")
    assert set(expected) == {"TrainConfig", "UserError", "load_model", "train"}
    assert_kept(expected, found)
    added = [found[name][parameter] for name in expected for parameter in found[name].keys() - expected[name].keys()]
    assert all(default != "required" for _, _, default in added)


def test_fields_keep_their_types_and_take_the_values_that_they_took(same):
    values = [None, True, False, -1, 0, 1, 2, 3, 0.5, 1e-9, 10**6, 2**63 - 1, "7", "1e-4", "a/b", "all", ["a", "b=c"]]
    expected = same(lambda version: {"types": version.ask("fields"), "values": version.ask("accepted", values=values)})
    assert set(expected["types"]["gpus"]) == {"<class 'int'>", "all"}
    assert expected["values"]["lr"]["'1e-4'"] == "0.0001"


def test_callbacks_see_the_same_calls_and_can_stop_the_run(same, models):
    def scenario(version):
        settings = small_run(models / "bert", steps_per_epoch=3, eval_data=["news=held.txt"], eval_every_steps=4)
        return {"seen": version.ask("train_with_hooks", settings=settings, stop_at=7), "run": run_folder()}

    expected = same(scenario)
    assert expected["run"]["links"]["latest"] == "checkpoints/step-7"
    assert any("news_loss" in logs for _, _, logs in expected["seen"]["calls"])


def test_train_raises_user_error(same):
    assert "Exception" in same(lambda version: set(version.ask("refusal", settings=small_run("./no-such-model"))))


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
def test_load_model_gives_the_same_network_and_tokenizer(same, models, family):
    assert same(lambda version: version.ask("loaded", name=models / family, text="ba, be."))["backend"]

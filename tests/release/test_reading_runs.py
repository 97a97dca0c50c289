"""The commands that only read a run give, of a release's run, the answers that the release gives."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.release import texts
from tests.release.comparing import assert_kept, read_json, shape
from tests.release.runs import add_bad_shard, small_run
from tests.release.versions import flags, only
from tests.support import read_lines

pytestmark = pytest.mark.slow

_OF_THE_MOMENT = ("step_age_seconds", "checkpoint_age_seconds", "verdict", "warm_up")


def model_in(folder):
    """Programs read the head of a model card, and people the rest."""
    return {
        "files": {path.name for path in folder.iterdir()},
        "config": read_json(folder / "config.json"),
        "card": set((folder / "README.md").read_text().split("---\n")[1].splitlines()),
        "weights": {name: float(abs(one).sum()) for name, one in load_file(folder / "model.safetensors").items()},
    }


def test_status_eval_inspect_export_report_fill_mask_and_load_model(release, today, models):
    is_continual = release.name != "first"
    settings = small_run(models / "bert", eval_data=["news=held"], eval_every_steps=4, milestone_steps=2, lr=0.01)
    release.run("train", *flags(**settings | {"max_steps": 12, "continual": is_continual or None}, keep_checkpoints=1))
    add_bad_shard()

    def answers(version):
        status = version.run("status", "run", "--json").json
        found = {"keys": shape(status), "status": {key: status[key] for key in status.keys() - set(_OF_THE_MOMENT)}}
        found["eval"] = version.run("eval", "run", "--data=held", "--json").json
        found["inspect"] = version.run("inspect", "held", "--json").json
        found["bad"] = shape(version.run("inspect", "spool", "--model=run", "--json", status=2).json)
        for number, words in enumerate([["--checkpoint=best", *["--blend=0.5"] * is_continual], ["--checkpoint=2"]]):
            version.run("export", "run", "--to", folder := Path(version.name, str(number)), *words)
            found[f"export {words}"] = model_in(folder)
        version.run("report", "run", "--to", page := Path(f"{version.name}.html"))
        assert all(word in page.read_text() for word in ("<html", "news", "train_0"))
        found["fill-mask"] = version.run("fill-mask", "run", f"{texts.WORDS[0]} [MASK].", "--json").json
        return found | {"load_model": version.ask("loaded", name="run", text="ba, be.")}

    assert_kept(answers(release), answers(today))


def test_the_ledger_keeps_its_keys(same, models):
    def scenario(version):
        settings = small_run(models / "bert", max_steps=99)
        add_bad_shard()
        version.run("train", *flags(**settings))
        return shape(read_lines(Path("run/shards.jsonl")))

    assert {"/[]/reason: str", "/[]/loss: float"} < same(scenario)


@only("second")
def test_finetune_and_extend(release, today, models):
    release.run("train", *flags(**small_run(models / "bert", max_steps=2, continual=True)))
    rows = "".join(f"{word} {texts.WORDS[number % 2]},{'ab'[number % 2]}\n" for number, word in enumerate(texts.WORDS))
    texts.write(Path("task.csv"), f"text,label\n{rows}")
    texts.write(Path("words.txt"), f"{texts.WORDS[0]}s\n")

    def answers(version):
        tuning = flags(train="task.csv", test="task.csv", epochs=1, seeds=2, device="cpu", json=True)
        version.run("extend", "run", "--to", folder := Path(version.name), "--words=words.txt", "--positions=80")
        return {
            "finetune": shape(version.run("finetune", "run", *tuning).json),
            "files": {path.name for path in folder.iterdir()},
            "config": read_json(folder / "config.json"),
        }

    assert_kept(expected := answers(release), answers(today))
    assert "/models/[]/difference: float" in expected["finetune"]

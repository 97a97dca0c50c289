"""A release's settings mean what they meant, as flags and as keys, and its own files still start both programs."""

import shutil
from pathlib import Path

import pytest

from tests.release import texts
from tests.release.comparing import read_json, shape
from tests.release.runs import produce, shipped_file, small_run
from tests.release.versions import flags, toml
from tests.shards import fill
from tests.support import read_lines

pytestmark = pytest.mark.slow

# With those that `small_run` and the tests add, these are all of each release's settings.
TRAIN = {"objective": "causal", "lowercase": False, "recipe": "fast", "lr": 0.02, "schedule": "cosine-restarts"}
TRAIN |= {"warmup_steps": 1, "decay_steps": 2, "restart_steps": 2, "restart_multiplier": 2, "restart_floor": 0.001}
TRAIN |= {"weight_decay": 0.5, "dropout": 0.2, "mask_rate": 0.4, "seed": 3, "gpus": "all", "collective_timeout": 9}
TRAIN |= {"activation_checkpointing": True, "checkpoint_every_steps": 2, "checkpoint_min_seconds": 7}
TRAIN |= {"keep_checkpoints": 1, "milestone_steps": 4, "steps_per_epoch": 3, "eval_data": ["a=held", "held"]}
TRAIN |= {"eval_every_steps": 3, "sample_prompt": ["ba", "be"], "sample_every_steps": 5, "tensorboard": True}
TRAIN |= {"keep_shards": True, "settle_seconds": 8, "flush_seconds": 6, "poll_seconds": 4, "max_steps": 7}
TRAIN |= {"precision": "fp32", "from_scratch": False, "compile": False}
TRAIN_SINCE_FIRST = {"continual": True, "replay": 0.25, "anchor": "held", "screen": False, "freeze": "embeddings"}
TRAIN_SINCE_FIRST |= {"max_hours": 2, "max_tokens": 10**6, "patience": 9, "micro_batch_tokens": 50}
TRAIN_SINCE_FIRST |= {"notify": "cat >> events.jsonl"}

PRODUCE = {"format": "text", "document": "line", "encoding": "gb18030", "text_field": "body", "deduplicate": True}
PRODUCE |= {"held_out": 0.1, "held_out_file": "held.jsonl", "part": "2/3", "objective": "mlm", "lowercase": False}
PRODUCE |= {"max_length": 48, "mask": "whole-word", "mask_rate": 0.4, "user_dictionary": "words.txt", "seed": 3}
PRODUCE |= {"passes": 2, "again": True, "watch": False, "quiet_seconds": 1, "shard_records": 30, "json": True}
PRODUCE |= {"shard_megabytes": 0.1, "max_ready": 900, "min_free_gigabytes": 0, "workers": 1, "name": "mine"}
PRODUCE |= {"spool": "spool", "tokenizer": "new", "train_tokenizer": 300}
PRODUCE_SINCE_FIRST = {"clean": True, "keep_out": ["test.txt"]}

SOURCES = [
    {"name": "a", "inputs": ["a.data"], "weight": 2, "format": "jsonl", "text_field": "body", "encoding": "gb18030"},
    {"inputs": ["b/*.txt"], "weight": 1, "document": "file"},
]
# One form for each will do, as the second release has all of the first one's settings.
IN_EACH_FORM = pytest.mark.parametrize(
    ("release", "form"), [("first", "flags"), ("second", "keys")], indirect=["release"]
)


def given(form, section, settings):
    """The words that give these settings. In a file, the first stands at the top, and every other key has dashes."""
    if form == "flags":
        return flags(**settings)
    first, *rest = [toml(**{key.replace("_", "_-"[n % 2]): settings[key]}) for n, key in enumerate(settings)]
    Path("my.toml").write_text(f"{first}[{section}]\n{''.join(rest)}")
    return ["--config=my.toml"]


@IN_EACH_FORM
def test_every_setting_of_the_trainer_and_the_keys_of_what_it_writes(same, release, models, form):
    def scenario(version):
        gpt2, more = models / "gpt2", TRAIN_SINCE_FIRST if release.name != "first" else {}
        settings = small_run(gpt2, False, tokenizer=gpt2, weights=gpt2 / "model.safetensors", **TRAIN, **more)
        words = given(form, "train", settings)
        version.run("train", *words)
        stored = read_json("run/settings.json")
        return {
            "given": sorted(settings),
            "stored": {name: stored[name] for name in settings.keys() - {"notify", "eval_data"}},
            "rates": [line["lr"] for line in read_lines(Path("run/metrics.jsonl"))],
            "scored": {(line["name"], line["step"]) for line in read_lines(Path("run/eval.jsonl"))},
            "journals": shape({path.name: read_lines(path) for path in Path().rglob("[me]*.jsonl")}),
            "status": shape(version.run("status", "run" if form == "flags" else words[0], "--json").json),
            "files": {str(path) for path in [*Path("run").glob("[!.]*"), *Path("run/latest").iterdir()]},
        }

    expected = same(scenario)
    assert expected["given"] == sorted(release.ask("fields")) and len(expected["rates"]) == TRAIN["max_steps"]


@IN_EACH_FORM
def test_every_setting_of_the_producer_and_the_keys_of_what_it_writes(same, release, form):
    settings = PRODUCE | (PRODUCE_SINCE_FIRST if release.name != "first" else {})
    listed = {flag[2:].replace("-", "_") for flag in release.arguments()["produce"] if flag.startswith("--")}
    assert {name for name in listed if not name.startswith("no_")} == {*settings, "help", "config"}

    def scenario(version):
        documents = texts.documents(20_000, chinese=True)
        texts.write(Path("text.csv"), texts.plain(documents).encode("gb18030"))
        texts.write(Path("test.txt"), texts.plain(documents[:30]))
        texts.write(Path("words.txt"), "我们北京 100000\n")
        inputs = {} if form == "flags" else {"inputs": ["text.csv"]}
        producer = version.run("produce", *given(form, "produce", settings | inputs), *([] if inputs else ["text.csv"]))
        manifests = list(map(read_json, Path("spool").glob("train_mine_*.json")))
        assert max(manifest["samples_num"] for manifest in manifests) == 30
        written = {"summary": producer.json, "manifests": manifests, "held": read_lines(Path("held.jsonl"))}
        return shape(written | {"tokenizer": dict.fromkeys(path.name for path in Path("new").iterdir())})

    assert "/held/[]/text: str" in same(scenario)


def test_every_key_of_a_mixture(same, models):
    def scenario(version):
        texts.write(Path("a.data"), texts.jsonl(texts.documents(9000, chinese=True), "body").encode("gb18030"))
        texts.write(Path("b/1.txt"), texts.plain(texts.documents(5000)))
        tables = "".join(f"[[produce.sources]]\n{toml(**source)}" for source in SOURCES)
        Path("my.toml").write_text(toml(spool="spool", model=models / "roberta", batch_size=3, max_length=64) + tables)
        summary = version.run("produce", "--config=my.toml", "--json", "--workers=1").json
        return {"keys": shape(summary), "sources": [[one["name"], one["weight"]] for one in summary["sources"]]}

    assert len(same(scenario)["sources"]) == 2


def test_the_releases_own_file_starts_both_programs(release, today, models):
    config = shipped_file(release, models / "bert")
    produce(today, 30_000, *config, passes=1, shard_records=30)
    today.run("train", *config, "--device=cpu", "--max-steps=2")
    steps = read_lines(Path("runs/pretrain/metrics.jsonl"))
    assert [line["samples"] + line["replayed"] for line in steps] == [112 if release.name == "first" else 8] * 2


def test_the_releases_example_file_starts_both_programs(release, today, models):
    shutil.copytree(release.code / "examples", "examples")
    for seed, name in enumerate(["web", "books", "wiki", "code", "papers"]):
        texts.write(Path("corpora", name, "1.jsonl"), texts.jsonl(texts.documents(3000, seed)))
    words = flags(config="examples/classic-gpt2.toml", tokenizer=models / "gpt2", max_length=8)
    today.produce_until(4, *words, "--shard-records=40", "--workers=1")
    today.run("train", *words, "--model", models / "gpt2", "--device=cpu", "--max-steps=3")
    steps = read_lines(Path("runs/classic-gpt2/metrics.jsonl"))
    assert [line["samples"] + line["replayed"] for line in steps] == [8 * 5] * 3
    assert steps[0]["lr"] == 1e-4 > steps[1]["lr"] > steps[2]["lr"]


def test_the_stock_recipe_is_the_stock_training(same, models):
    def scenario(version):
        fill(Path("spool"), [200, 136])
        words = flags(spool="spool", out="run", model=models / "bert", recipe="stock", device="cpu", exit_when_idle=0)
        version.run("train", *words)
        stored, steps = read_json("run/settings.json"), read_lines(Path("run/metrics.jsonl"))
        return {
            "settings": [stored[key] for key in ("batch_size", "grad_accum", "warmup_steps", "max_steps", "schedule")],
            "steps": [[line["samples"], line.get("replayed", 0), line["lr"]] for line in steps],
        }

    steps = [[112, 0, pytest.approx(0.00176 * done / 3125)] for done in range(3)]
    assert same(scenario) == {"settings": [7, 16, 3125, 125_000, "linear"], "steps": steps}

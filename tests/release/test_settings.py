"""Each setting means what it meant: by default, as a flag, and as a key of a TOML file."""

import tomllib
from pathlib import Path

import pytest

from tests.release import texts
from tests.release.comparing import contents, run_folder, shards
from tests.release.runs import small_run
from tests.release.versions import flags, toml

pytestmark = pytest.mark.slow

# With those that `small_run` and the tests add, these are all of the release's settings.
TRAIN = {"objective": "causal", "lowercase": False, "recipe": "fast", "lr": 0.02, "schedule": "cosine-restarts"}
TRAIN |= {"warmup_steps": 1, "decay_steps": 2, "restart_steps": 2, "restart_multiplier": 2, "restart_floor": 0.001}
TRAIN |= {"weight_decay": 0.5, "dropout": 0.2, "mask_rate": 0.4, "seed": 3, "gpus": "all", "collective_timeout": 9}
TRAIN |= {"activation_checkpointing": True, "checkpoint_every_steps": 2, "checkpoint_min_seconds": 7}
TRAIN |= {"keep_checkpoints": 1, "milestone_steps": 4, "steps_per_epoch": 3, "eval_data": ["a=held.txt", "held.txt"]}
TRAIN |= {"eval_every_steps": 3, "sample_prompt": ["ba", "be"], "sample_every_steps": 5, "tensorboard": True}
TRAIN |= {"keep_shards": True, "settle_seconds": 8, "flush_seconds": 6, "poll_seconds": 4, "max_steps": 7}
TRAIN |= {"from_scratch": False, "compile": False}  # Other tests start from scratch, and compiling takes minutes.

PRODUCE = {"format": "text", "document": "line", "encoding": "gb18030", "text_field": "body", "deduplicate": True}
PRODUCE |= {"held_out": 0.1, "held_out_file": "held/out.jsonl", "part": "2/3", "objective": "mlm", "lowercase": False}
PRODUCE |= {"max_length": 48, "mask": "whole-word", "mask_rate": 0.4, "user_dictionary": "words.txt", "seed": 3}
PRODUCE |= {
    "passes": 2,
    "again": True,
    "watch": False,
    "quiet_seconds": 1,
    "shard_records": 30,
    "shard_megabytes": 0.01,
}
PRODUCE |= {"max_ready": 900, "min_free_gigabytes": 0, "workers": 2, "name": "mine", "json": True, "spool": "spool"}

SOURCES = [
    {"name": "a", "inputs": ["a.data"], "weight": 2, "format": "jsonl", "text_field": "body", "encoding": "gb18030"},
    {"inputs": ["b/*.txt"], "weight": 1, "document": "file"},
]


def given(form, section, settings):
    """The words that give these settings. In a file, the first stands at the top, which the programs share."""
    if form == "flags":
        return flags(**settings)
    first, *rest = [{name.replace("_", "-") if form == "dashed" else name: value} for name, value in settings.items()]
    Path("my.toml").write_text(f"{toml(**first)}[{section}]\n" + "".join(toml(**one) for one in rest))
    return [f"--config={Path('my.toml').absolute()}"]


@pytest.mark.parametrize("form", ["flags", "keys", "dashed"])
def test_every_setting_of_the_trainer(same, released, models, form):
    def scenario(version):
        gpt2 = models / "gpt2"
        settings = small_run(gpt2, tokenizer=gpt2, weights=gpt2 / "model.safetensors", **TRAIN)
        assert set(settings) == set(released.ask("fields"))
        words, here = given(form, "train", settings), Path.cwd()
        version.run("train", *words, cwd=here if form == "flags" else here.parent)  # Paths follow the file.
        status = version.run("status", "run" if form == "flags" else words[0], "--json").json
        return {"run": run_folder(), "status": status, "events": len(list(Path("run/tensorboard").iterdir()))}

    assert same(scenario)["status"]["step"] == TRAIN["max_steps"]


@pytest.mark.parametrize("recipe", [None, "stock", "fast", "pretrain.toml"])
def test_the_trainers_defaults_and_the_releases_own_file(same, released, models, recipe):
    words = ["--config", released.code / recipe] if recipe == "pretrain.toml" else flags(recipe=recipe)

    def scenario(version):
        small_run(models / "bert")
        version.run(
            "train", *words, *flags(spool="spool", out="run", model=models / "bert", device="cpu", exit_when_idle=0)
        )
        return run_folder()

    assert same(scenario)["settings.json"]["max_steps"] == 125_000


def test_the_releases_example_file(same, released, models):
    def scenario(version):
        settings = small_run(models / "gpt2", tokenizer=models / "gpt2", eval_data=["held.txt"], max_steps=3)
        version.run("train", "--config", released.code / "examples/classic-gpt2.toml", *flags(**settings))
        return run_folder()

    assert len(same(scenario)["metrics.jsonl"]) == 3


@pytest.mark.parametrize("form", ["flags", "keys"])
def test_every_setting_of_the_producer(same, released, models, form):
    settings = PRODUCE | {"tokenizer": "new", "train_tokenizer": 300}
    listed = {flag[2:].replace("-", "_") for flag in released.arguments("produce") if flag.startswith("--")}
    assert {name for name in listed if not name.startswith("no_")} == {*settings, "help", "config"}
    texts.write(Path("../text.csv"), texts.plain(texts.documents(20_000, chinese=True)).encode("gb18030"))

    def scenario(version):
        texts.write(Path("words.txt"), "我们北京 100000\n")
        Path("held").mkdir()
        inputs = {} if form == "flags" else {"inputs": ["../text.csv"]}
        words = [*given(form, "produce", settings | inputs), *([] if inputs else ["../text.csv"])]
        if version is not released:  # Training a tokenizer breaks ties by chance, so both use the release's.
            Path("../tokenizer").rename("new")
        summary = version.run("produce", *words).json
        found = {"summary": summary, "shards": shards(), "held": contents("held"), "tokenizer": contents("new")}
        Path("new").rename("../tokenizer")
        return found

    assert same(scenario)["summary"]["held_out"]


def test_a_new_tokenizer_has_the_releases_files(same):
    def scenario(version):
        texts.write(Path("text.txt"), texts.plain(texts.documents(20_000)))
        version.run("produce", "text.txt", *flags(spool="spool", tokenizer="new", train_tokenizer=300, workers=1))
        files = contents("new")
        vocabulary = list(files["tokenizer.json"]["model"].pop("vocab"))
        return files | {"vocab.txt": [len(vocabulary), vocabulary[:5]]}

    assert same(scenario)["vocab.txt"][0] == 300


def test_every_key_of_a_mixture(same, released, models):
    declared = (released.code / "mlm_pretrain/config/produce.py").read_text().split("@dataclass")[1]
    assert {line.split(":")[0].strip() for line in declared.splitlines() if "= setting(" in line} == {
        *SOURCES[0],
        *SOURCES[1],
    }

    def scenario(version):
        texts.write(Path("a.data"), texts.jsonl(texts.documents(9000, chinese=True), "body").encode("gb18030"))
        texts.write(Path("b/1.txt"), texts.plain(texts.documents(5000)))
        tables = "".join(f"[[produce.sources]]\n{toml(**source)}" for source in SOURCES)
        Path("my.toml").write_text(toml(spool="spool", model=models / "roberta", batch_size=3, max_length=64) + tables)
        return {"summary": version.run("produce", "--config=my.toml", "--json").json, "shards": shards()}

    assert len(same(scenario)["summary"]["sources"]) == 2


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_the_producers_defaults(same, models, family):
    def scenario(version):
        text = texts.write(Path("text"), texts.plain(texts.documents(20_000) + texts.documents(5000, chinese=True)))
        version.run("produce", "-", "--spool=piped", "--tokenizer", models / family, stdin=text.absolute())
        summary = version.run("produce", text, "--spool=spool", "--tokenizer", models / family, "--json").json
        checked = version.run("inspect", "spool", "--json").json
        return {"summary": summary, "shards": shards(), "piped": shards("piped"), "inspect": set(checked)}

    assert same(scenario)["summary"]["shards"] == 1


def test_the_producer_reads_the_releases_own_file_and_pauses_where_it_did(same, released, models):
    path = released.code / "pretrain.toml"
    assert tomllib.loads(path.read_text())["produce"] == {"passes": "forever"}

    def scenario(version):
        texts.write(Path("text.txt"), texts.plain(texts.documents(20_000)))
        words = flags(config=path, spool="spool", tokenizer=models / "bert", shard_records=1, json=True)
        producer = version.start("produce", "text.txt", *words)
        producer.wait_for("paused")
        producer.terminate()
        return {"records": producer.finish().json["records"], "shards": shards()}

    assert same(scenario)["records"] == 40

"""Unlabelled text, a missing test file, and the list of mistakes."""

import json
import random
import subprocess
from pathlib import Path

import pytest
import transformers
from sklearn.metrics import precision_recall_fscore_support

from mlm_pretrain.cli import main
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning import teaching
from mlm_pretrain.finetuning.fitting import Tuner
from mlm_pretrain.finetuning.unlabelled import read_unlabelled
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.splitting import splits_of
from mlm_pretrain.tasks.task import read_task
from mlm_pretrain.text.sentence_modules import mean_pooling
from tests.finetuning.samples import QUICK, TEST_TEXTS, as_csv, sentences, texts
from tests.models.samples import save_peer
from tests.topics import WORDS, spelled
from tests.topics import texts as on_topics


def save_knowing(folder, knows=True):
    """An embedding model in which the words of a topic are alike, or else all words are."""
    peer = save_peer(folder)
    table = peer.get_input_embeddings().weight.detach()
    table[5:] = 50 * table[[5 + (n - 5) // WORDS * knows for n in range(5, len(table))]]
    peer.save_pretrained(folder)
    for name, data in mean_pooling(32, 24).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def few_labels(tmp_path, monkeypatch):
    """Most words are in no labelled text, so only a teacher can tell their topic."""
    monkeypatch.setattr(teaching.plan, "_GUESSES_SEEN", 4000)
    for name, count, seed in (("train", 64, 0), ("test", 80, 1)):
        rows = ((spelled(ids * 2), f"topic {topic}") for topic, ids in on_topics(count, seed, length=1))
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in rows))
    (tmp_path / "more.txt").write_text("".join(f"{spelled(ids)}\n" for _, ids in on_topics(600, 2, length=2)))


def test_a_teachers_guesses_beat_the_labels_alone_and_are_what_is_saved(finetune, few_labels, tmp_path):
    alone, teacher, result = finetune(
        "bert", "--unlabelled=more.txt", "--teacher", save_knowing(tmp_path / "t"), "--save=out"
    )
    assert [one["role"] for one in (alone, teacher, result)] == ["alone", "teacher", "result"]
    assert teacher["mean"] > 0.9 and result["mean"] > alone["mean"] + 0.2 and result["model_labelled"] > 400
    classify, test = (
        transformers.pipeline("text-classification", "out"),
        read_task(TaskSettings(train=Path("test.csv"))).train,
    )
    assert sum(classify(one.texts[0])[0]["label"] == one.labels[0] for one in test) / 80 == result["scores"][0]
    assert result["parameters"] == classify.model.num_parameters() and result["milliseconds"] > 0
    card = Path("out/README.md").read_text()
    assert "model-labelled texts, whose labels are by" in card and str(tmp_path) not in card


def test_a_teacher_that_knows_nothing_does_no_harm(finetune, tmp_path):
    Path("more.txt").write_text("".join(f"{text}\n" for text, _ in texts(300, seed=7)))
    alone, teacher, result = finetune(
        "bert", "--unlabelled=more.txt", "--teacher", save_knowing(tmp_path / "t", knows=False)
    )
    assert teacher["mean"] < alone["mean"]
    assert (result["scores"], result["trained_with"], result["model_labelled"]) == (
        alone["scores"],
        "the labels alone",
        0,
    )


def test_nothing_that_is_scored_is_ever_learned_from(few_labels, tmp_path, monkeypatch, capsys):
    fit, seen = Tuner.fit, []

    def noting(self, examples, seed, guesses=(), *more):
        seen.append(({one.texts for one in examples}, {one.texts for one, _ in guesses}))
        return fit(self, examples, seed, guesses, *more)

    monkeypatch.setattr(Tuner, "fit", noting)
    every = read_task(TaskSettings(train=Path("train.csv"))).train
    with Path("more.txt").open("a") as file:
        file.writelines(f"{one.texts[0].upper()}!\n" for one in every)
    words = "--train=train.csv", "--unlabelled=more.txt", f"--teacher={save_knowing(tmp_path / 't')}", "--save=out"
    assert main(["finetune", "bert", *words, *QUICK]) == 0
    assert "from a fifth of each class of the training file" in capsys.readouterr().out
    *scored_fits, (saved, _) = seen
    tested, labelled = {one.texts for one in splits_of(every, 5)[0][1]}, {one.texts for one in every}
    assert saved == labelled and not any(tested & examples for examples, _ in scored_fits)
    assert not any(
        text.lower().rstrip("!") in {own for (own,) in labelled} for _, guessed in seen for (text,) in guessed
    )
    assert any(guessed for _, guessed in seen)


@pytest.mark.parametrize("kind", ["pairs", "classes", "tags"])
def test_each_kind_of_task_learns_from_a_fine_tuned_teacher(finetune, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(teaching, "_TEACHERS_STEPS", 60)
    monkeypatch.setattr(teaching.plan, "_GUESSES_SEEN", 600)
    monkeypatch.setattr(teaching.plan, "default_lr", lambda _: 5e-3)

    def rows(count, seed):
        for (first, one), (second, other) in zip(texts(count, seed), texts(count, seed + 9), strict=True):
            yield (
                {"a1": first[:19], "a2": second[:19], "label": other}
                if kind == "pairs"
                else {"text": f"{first[:19]} {second[:19]}", "label": sorted({one, other})}
            )

    for name, count, seed in (("train", 64, 0), ("test", 30, 1), ("more", 100, 2)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(count, seed)))
    if kind == "tags":
        Path("more.jsonl").write_text(
            "".join(json.dumps({"text": " ".join(dict(one))}) + "\n" for one in sentences(200, 3, 6))
        )
    # With so low a rate, the labels alone make too few steps to learn anything.
    flags = "--unlabelled=more.jsonl", "--teacher=bert", "--lr=2e-3", "--epochs=1"
    alone, _, result = finetune("bert", *flags, kind="conll" if kind == "tags" else "jsonl")
    assert result["model_labelled"] > 20 and result["mean"] > alone["mean"]


@pytest.mark.slow
def test_without_a_teacher_it_pretrains_and_keeps_to_its_time(finetune, few_labels, monkeypatch):
    monkeypatch.setattr(teaching.plan, "_GUESSES_SEEN", 10**9)
    monkeypatch.setattr(teaching.plan, "_MOST_EPOCHS", 5000)  # which would take minutes
    start = subprocess.Popen  # The screen would stop words such as these.
    monkeypatch.setattr(
        subprocess, "Popen", lambda words, **how: start([*words, *["--no-screen"] * ("train" in words)], **how)
    )
    pretrained_on, models = teaching.pretrained_on, []

    def noting(texts, model, *others):
        models.extend((model, pretrained_on(texts, model, *others)))
        return models[-1]

    monkeypatch.setattr(teaching, "pretrained_on", noting)
    alone, result = finetune("bert", "--unlabelled=more.txt", "--max-minutes=0.2")
    before, after = (model.weights["embeddings.word_embeddings.weight"] for model in models)
    assert not before.equal(after)
    assert result["scores"] == alone["scores"] or "pretraining" in result["trained_with"]


def test_unlabelled_text_comes_in_any_form_and_without_test_texts(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    long = " ".join(f"This is sentence number {n} of a long document." for n in range(3))
    (folder / "a.html").write_text(f"<html><body><p>{long} {TEST_TEXTS[0][0]}.</p></body></html>")
    (folder / "b.csv").write_text(
        f"id;message\n1;where is my card\n2;Where is my card?\n3;{TEST_TEXTS[1][0].upper()}\n"
    )
    task = read_task(TaskSettings(train=Path("train.csv"), test=Path("test.csv")))
    found = sorted(one.texts[0].lower().rstrip("?") for one in read_unlabelled([folder], task, None))
    assert found == [*(f"this is sentence number {n} of a long document." for n in range(3)), "where is my card"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--teacher=bert"], "--teacher needs text to label"),
        (["--unlabelled=nowhere"], "nowhere: no such file or folder"),
        (["--unlabelled=test.csv"], "no text besides those that are labelled"),
        (["--mistakes=test.csv"], "the mistakes would overwrite test.csv"),
        (["--save=out", "--mistakes=out/a.txt"], "must not ship with the model"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(finetune, flags, message):
    said = finetune("bert", *flags, status=2)
    assert message in said and "seed 1" not in said


def test_the_training_files_column_is_read_and_no_sentence_of_a_test_text_survives():
    Path("a.csv").write_text(
        "body,label\nCard lost. Please help.,x\nWhere is it?,y\nA longer text than any other here,x\n"
    )
    rows = "card lost", "Hello. Where is it? Thanks.", "This one is new"
    Path("more.csv").write_text("text,body\n" + "".join(f"the wrong column,{row}\n" for row in rows))
    task = read_task(TaskSettings(train=Path("a.csv"), text_field="body", label_field="label"))
    assert [one.texts for one in read_unlabelled([Path("more.csv")], task, None)] == [("This one is new",)]


def test_a_few_guesses_bring_no_further_epochs():
    assert teaching.plan.with_guesses(1000, 4, 2, 16, 1e-3) == (1, 2, 16, 1e-3)


def test_without_a_test_file_each_example_is_scored_once(capsys):
    assert main(["finetune", "bert", "--train=train.csv", *QUICK, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["scored_on"], found["test_examples"]) == ("5-fold cross-validation", 64)
    assert found["models"][0]["mean"] > 0.8


def test_a_split_is_by_class_and_keeps_copies_on_one_side():
    examples = [Example(n, (f"text {n}",), (f"class {n % 4}",)) for n in range(40)]
    copies = [one._replace(texts=(f" {one.texts[0].upper()}!",)) for one in examples[:8]]
    for learn_from, score_on in splits_of(random.Random(0).sample(examples + copies, 48), 5):
        assert not {one.line for one in learn_from} & {one.line for one in score_on}
        assert sorted(line % 4 for line in {one.line for one in score_on}) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_the_mistakes_are_those_of_the_saved_model_and_stay_outside_its_folder(finetune):
    rows = [*TEST_TEXTS, ("w10 w11 w12 w13 \x1b[2J", "high")]
    Path("test.csv").write_text(as_csv(rows))
    finetune("bert", "--save=out")
    answers = transformers.pipeline("text-classification", "out")([text for text, _ in rows])
    right, given, listed = (
        [label for _, label in rows],
        [one["label"] for one in answers],
        Path("out-mistakes.txt").read_text(),
    )
    classes, confusions, wrong = ([line.split() for line in part.splitlines()[2:]] for part in listed.split("\n\n"))
    expected = zip(("high", "low"), *precision_recall_fscore_support(right, given), strict=True)
    assert sorted(classes) == [[name, f"{p:.1%}", f"{r:.1%}", str(int(n))] for name, p, r, _, n in expected]
    assert all(int(n) == [*zip(right, given, strict=True)].count((a, b)) for a, b, n in confusions)
    surest = sorted((n for n in range(len(rows)) if right[n] != given[n]), key=lambda n: -answers[n]["score"])
    assert [int(row[0]) - 2 for row in wrong] == surest and len(rows) - 1 in surest and "\x1b" not in listed
    assert not any(b"w10 w11" in path.read_bytes() for path in Path("out").iterdir())


def test_a_taggers_mistakes_are_by_entity(finetune):
    finetune("bert", kind="conll")
    assert "w10: A" in (listed := Path("mistakes.txt").read_text()) and "(nothing)" in listed

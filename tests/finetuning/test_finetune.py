"""The command, against what transformers itself makes of the same models."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import accuracy_score, f1_score

from mlm_pretrain.common import log
from mlm_pretrain.finetuning import loop, plan, pretrained
from mlm_pretrain.finetuning.encoding import Record, encode
from mlm_pretrain.formats.tags import spelled
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.task import Task
from tests.causal import samples as causal
from tests.finetuning.samples import TEST_SENTENCES, TEST_TEXTS, as_conll, as_csv, texts
from tests.gpus import fill_the_gpu, fill_the_machine
from tests.models.samples import same_tensors, save_peer
from tests.shards import fill
from tests.support import SHARED, TRAINER, needs_shared

CLASSIFYING, TAGGING = Task("class", [], [], ["a", "b"]), Task("tags", [], [], ["B-A", "O"])


def test_running_out_of_memory_is_reported_as_that(finetune, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", fill_the_gpu)
    assert "The GPU ran out of memory while fine-tuning bert. Lower --batch-size" in finetune("bert", status=2)
    monkeypatch.setattr(transformers.BertModel, "forward", fill_the_machine)
    assert "error: The machine ran out of memory while loading bert." in finetune("bert", status=2)


def model_of(family, folder):
    if family in causal.FAMILIES:
        causal.save_peer(folder / family, family)
    else:
        save_peer(folder / family, family)
    return folder / family


FAMILIES = ["bert", *(pytest.param(name, marks=pytest.mark.slow) for name in ("roberta", "gpt2", "llama"))]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_saved_classifier_scores_in_transformers_what_was_printed(finetune, tmp_path, family):
    _, last = finetune("bert", model_of(family, tmp_path), "--seeds=2", "--save=out")
    answers = transformers.pipeline("text-classification", "out", device="cpu")(
        [text for text, _ in TEST_TEXTS], truncation=True
    )
    pair = [label for _, label in TEST_TEXTS], [answer["label"] for answer in answers]
    assert 0.6 < last["scores"][0] == pytest.approx(accuracy_score(*pair))
    assert last["macro_f1"]["scores"][0] == pytest.approx(f1_score(*pair, average="macro"))
    assert last["mean"] == pytest.approx(sum(last["scores"]) / 2)
    assert transformers.AutoConfig.from_pretrained("out").model_type == family


@pytest.mark.parametrize("family", FAMILIES)
def test_the_saved_tagger_scores_in_transformers_what_was_printed(finetune, tmp_path, family):
    (result,) = finetune(model_of(family, tmp_path), "--save=out", kind="conll")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    network = transformers.AutoModelForTokenClassification.from_pretrained("out")
    answers = []
    for sentence in TEST_SENTENCES:
        inputs = tokenizer([word for word, _ in sentence], is_split_into_words=True, return_tensors="pt")
        chosen = network(**inputs).logits[0].argmax(-1).tolist()
        owners = [
            None if token == "Ġ" else word for token, word in zip(inputs.tokens(), inputs.word_ids(), strict=True)
        ]
        answers.append([network.config.id2label[chosen[owners.index(n)]] for n in range(len(sentence))])
    assert result["mean"] == pytest.approx(entity_f1([[tag for _, tag in one] for one in TEST_SENTENCES], answers))
    if family in causal.FAMILIES:
        assert tokenizer.decode(inputs["input_ids"][0]).split() == [word for word, _ in sentence]
    else:
        assert result["mean"] > 0.8


def test_pairs_with_several_labels_score_in_the_pipeline_what_was_printed(finetune, tmp_path):
    def rows(count, seed, noise):
        both = zip(texts(count, seed, noise), texts(count, seed + 1), strict=True)
        return [
            {"text": first, "text_pair": second, "label": ["first"] * (one == "low") + ["second"] * (other == "low")}
            for (first, one), (second, other) in both
        ]

    test = rows(40, 5, 0.4)
    for name, part in (("train", rows(128, 0, 0)), ("test", test)):
        (tmp_path / f"{name}.json").write_text(json.dumps(part))
    (result,) = finetune("bert", "--epochs=15", "--save=out", kind="json")
    pipeline = transformers.pipeline("text-classification", "out", device="cpu", top_k=None)
    answers = pipeline([{"text": row["text"], "text_pair": row["text_pair"]} for row in test])
    given = [{one["label"] for one in answer if one["score"] > 0.5} for answer in answers]
    pair = [
        [[name in row for name in ("first", "second")] for row in side] for side in ([r["label"] for r in test], given)
    ]
    assert 0.8 < result["mean"] == pytest.approx(f1_score(*pair, average="micro"))
    assert result["macro_f1"]["mean"] == pytest.approx(f1_score(*pair, average="macro"))


@pytest.mark.parametrize("normalized", [False, True], ids=["as extend adds it", "as transformers does"])
def test_the_pipeline_finds_what_was_scored_when_characters_make_one_token_or_it_is_said(
    finetune, tmp_path, monkeypatch, normalized
):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda message, *_: warnings.append(message))
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    vocabulary = sorted(tokenizer.vocab, key=tokenizer.vocab.get)[:-6] + list("我在北京人")
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(vocabulary)})
    tokenizer.add_tokens([transformers.AddedToken("北京", normalized=normalized)])
    tokenizer.save_pretrained("bert")
    (tmp_path / "bert/vocab.txt").unlink(missing_ok=True)
    tagged = [[*zip("我在北京", ["O", "O", "B-LOC", "E-LOC"], strict=True)], [*zip("京人", "OO", strict=True)]]
    for name in ("train", "test"):
        (tmp_path / f"{name}.conll").write_text(as_conll(tagged * 20))
    assert finetune("bert", "--lr=3e-3", "--epochs=20", "--save=out", kind="conll")[0]["mean"] == 1
    found = transformers.pipeline("ner", "out", device="cpu", aggregation_strategy="first")("我在北京")
    agrees = [(one["entity_group"], one["start"], one["end"]) for one in found] == [("LOC", 2, 4)]
    assert agrees != normalized == any("not quite the pipeline's" in message for message in warnings)


def test_no_score_is_printed_for_text_that_the_vocabulary_lacks(finetune, tmp_path):
    (tmp_path / "test.csv").write_text(as_csv([("Это очень хорошо w10", "low"), ("Это плохо", "high")]))
    log = finetune("bert", status=2)
    assert "83% of the tokens of --test are [UNK]" in log and "epochs" not in log
    assert "train.csv: text from column 'text' and labels from 'label', such as 'w" in log


def test_weights_follow_from_the_seed_and_the_training_file_alone(finetune, tmp_path):
    first, second = finetune("bert", "bert", "--seeds=2", "--epochs=1", "--save=one")
    assert first["scores"] == second["scores"] and (second["difference"], second["verdict"]) == (0, "noise")
    (tmp_path / "test.csv").write_text(as_csv([*texts(9, seed=2), ("w99 w98", "unseen")]))
    finetune("bert", "--epochs=1", "--save=two")
    assert same_tensors(load_file("one/model.safetensors"), load_file("two/model.safetensors"))


def test_every_model_gets_the_same_new_head_even_if_it_had_one(finetune):
    finetune("bert", "--epochs=1", "--save=tuned")
    plain, tuned = pretrained.load_all(("bert", "tuned"), CLASSIFYING)
    heads = [model.with_new_head(seed).classifier.weight for model, seed in ((plain, 0), (tuned, 0), (plain, 1))]
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[0], heads[2])


def test_training_equals_a_plain_loop_over_whole_batches_and_all_embeddings(monkeypatch):
    monkeypatch.setattr(loop, "_MICRO_BATCH", 8)
    (model,) = pretrained.load_all(("bert",), TAGGING)
    peer = copy.deepcopy(network := model.with_new_head(0)).eval()
    step = [Record([2, 50, 9, 70, 3], ["O", "B-A"], [1, 3]), Record([2, 70, 3], ["O"], [1])]
    losses = [*loop.train(network, [step] * 4, 1e-3)]

    ids = torch.tensor([[2, 50, 9, 70, 3], [2, 70, 3, 0, 0]])
    labels = torch.tensor([[-100, 1, -100, 0, -100], [-100, 1, -100, -100, -100]])
    optimizer = torch.optim.Adam(peer.parameters())
    for share, loss in zip((1, 0.75, 0.5, 0.25), losses, strict=True):
        optimizer.param_groups[0]["lr"] = share * 1e-3
        optimizer.zero_grad()
        (expected := peer(ids, attention_mask=ids != 0, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-3)
    torch.testing.assert_close(*(one.get_input_embeddings().weight for one in (network, peer)), atol=1e-4, rtol=0)


def test_no_word_of_a_long_sentence_is_lost():
    (model,) = pretrained.load_all(("bert",), TAGGING)
    words = (*(f"w{n}-w5" for n in range(10, 60)), "\u200b", "w7" + "-w8" * 50, "w9")
    text, places = spelled(words)
    (records,) = encode([Example(1, (text,), ("O",) * len(words), places)], model.tokenizer)
    firsts = [None if own is None else record.ids[record.places[own]] for record in records for own in record.words]
    assert firsts == [*range(10, 60), None, 7, 9]
    assert len(loop.predict(model.with_new_head(0), [records])[0].labels) == len(words)


def test_each_epoch_has_each_example_once_in_an_order_of_its_own():
    examples = [Example(1, (text,), (label,)) for text, label in texts(70)]
    steps = plan.plan_steps(examples, 2, 8, seed=0)
    assert (
        sorted(n for step in steps[:9] for n in step) == sorted(n for step in steps[9:] for n in step) == [*range(70)]
    )
    assert steps[:9] != steps[9:] and steps != plan.plan_steps(examples, 2, 8, seed=1)


def embeddings(model):
    return model.weights["embeddings.word_embeddings.weight"]


def test_a_run_alone_is_compared_with_its_start_as_the_run_read_it(job, finetune, tmp_path):
    fill(job.spool, [8])
    job.train(model=tmp_path / "bert", lowercase=False)
    assert [one["model"] for one in finetune(job.run, "--epochs=1")] == [str(tmp_path / "bert"), str(job.run)]
    start, trained, base = *pretrained.load_all((str(job.run),), TAGGING), *pretrained.load_all(("bert",), TAGGING)
    assert torch.equal(embeddings(start), embeddings(base)) and not torch.equal(embeddings(trained), embeddings(base))
    assert [one.tokenizer.tokenize("W9") for one in (start, trained, base)] == [["[UNK]"], ["[UNK]"], ["w9"]]

    shutil.rmtree("bert")
    assert "began from a model that cannot be had now" in finetune(job.run, status=2)
    assert len(finetune(job.run / "latest", "--epochs=1")) == 1


@pytest.mark.slow
def test_a_continual_run_has_its_own_copy_of_its_start(job, tmp_path):
    fill(job.spool, [8])
    job.train(model=tmp_path / "bert", continual=True)
    (base,) = pretrained.load_all(("bert",), TAGGING)
    shutil.rmtree("bert")
    start, _ = pretrained.load_all((str(job.run),), TAGGING)
    assert torch.equal(embeddings(start), embeddings(base))


def test_a_run_from_scratch_began_from_the_new_weights_of_its_seed(job):
    fill(job.spool, [8])
    job.train(lr=0, seed=7)
    start, untrained = pretrained.load_all((str(job.run),), TAGGING)
    assert start.name == "new weights" and same_tensors(start.weights, untrained.weights)


def test_a_checkpoint_may_go_while_it_loads_and_between_seeds(finetune, tmp_path, monkeypatch):
    (expected,) = finetune("bert", "--seeds=2", "--epochs=1")
    shutil.copytree("bert", "old")
    (latest := tmp_path / "latest").symlink_to("old")
    from_files, predict = pretrained._from_files, loop.predict

    def after_pruning(*arguments):
        shutil.rmtree("old", ignore_errors=True)
        latest.unlink()
        latest.symlink_to("bert")
        return from_files(*arguments)

    monkeypatch.setattr(pretrained, "_from_files", after_pruning)
    monkeypatch.setattr(loop, "predict", lambda *given, **how: shutil.rmtree("bert", True) or predict(*given, **how))
    assert finetune("latest", "--seeds=2", "--epochs=1")[0]["scores"] == expected["scores"]


def without_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["bert.encoder.layer.1.output.dense.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such file or folder"),
        (without_a_weight, "no weights for encoder.layer.1.output.dense.weight"),
        (lambda folder: (folder / "vocab.txt").unlink(), "has no usable tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot make a classifier of"),
    ],
)
def test_a_bad_last_model_is_refused_before_any_training(finetune, tmp_path, damage, message):
    damage(shutil.copytree(tmp_path / "bert", tmp_path / "bad"))
    log = finetune("bert", tmp_path / "bad", "--save=out", status=2)
    assert message in log and "epochs" not in log
    assert [path for path in tmp_path.iterdir() if path.is_dir() and path.name not in ("bert", "bad")] == []


def test_save_takes_only_an_empty_folder_and_leaves_nothing_after_a_failure(finetune, tmp_path):
    log = finetune("bert", "--save=bert", status=2)
    assert "choose another --save" in log and "epochs" not in log
    (tmp_path / "out").mkdir()
    assert "Give --lr less than" in finetune("bert", "--lr=1e30", "--save=out", status=2)
    assert [*(tmp_path / "out").iterdir()] == []


@pytest.mark.slow
@pytest.mark.network
@needs_shared
def test_the_defaults_teach_two_layers_to_tag_from_1500_sentences(processes, tmp_path):
    tagged = (SHARED / "tasks/ncbi-disease/train.conll").read_text().split("\n\n")
    (tmp_path / "train.conll").write_text("\n\n".join(tagged[:1500]))
    (tmp_path / "test.conll").write_text("\n\n".join(tagged[-900:]))
    words = "google/bert_uncased_L-2_H-128_A-2", "--train=train.conll", "--test=test.conll", "--seeds=1", "--json"
    assert json.loads(processes.run(*TRAINER, "finetune", *words).out)["models"][0]["mean"] > 0.5


def test_a_space_that_is_a_token_is_taught_to_begin_no_entity(tmp_path):
    (model,) = pretrained.load_all((str(model_of("gpt2", tmp_path)),), TAGGING)
    example = Example(1, ("w1 w2 w3",), ("B-A", "I-A", "B-A"), ((0, 2), (3, 5), (6, 8)))
    [[record]] = encode([example], model.tokenizer)
    tokens = model.tokenizer.convert_ids_to_tokens([record.ids[place] for place in record.places])
    taught = [pair for pair in zip(tokens, record.labels, strict=True) if not pair[0].isdecimal()]
    assert taught == [("Ġ", "O"), ("w", "B-A"), ("Ġ", "I-A"), ("w", "I-A"), ("Ġ", "O"), ("w", "B-A")]

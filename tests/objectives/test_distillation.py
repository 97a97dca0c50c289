"""`train --teacher`: the model learns an embedding model's vectors for the texts that it trains on."""

import json
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import SentenceTransformer

from mlm_pretrain.common import UserError
from mlm_pretrain.models.teacher import Teacher
from mlm_pretrain.models.text_encoders import PackedEncoder
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.text.records import Record, StoredRecord
from tests import faults
from tests.distributed.launching import train_ranks
from tests.models.samples import make_learner, save_peer, train
from tests.shards import SPECIAL, VOCABULARY, write_shard
from tests.stream.runs import whole_state
from tests.support import read_lines
from tests.topics import records, spelled, texts, topics_job
from tests.training.test_meta import META, Watcher


def write_teacher(folder, known=range(5, VOCABULARY)):
    """With other ids and another width than the student's, a pooling that is not the mean, and a prompt."""
    save_peer(folder, hidden_size=24, num_hidden_layers=1)
    (folder / "vocab.txt").write_text("\n".join([*SPECIAL, *(f"w{n}" for n in reversed(known))]) + "\n")
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [{"name": k, "path": p, "type": f"sentence_transformers.models.{k}"} for k, p in paths.items()],
        "1_Pooling/config.json": {"word_embedding_dimension": 24, "pooling_mode": "max"},
        "config_sentence_transformers.json": {
            "prompts": {"query": "w8 ", "passage": "w9 w9 "},
            "default_prompt_name": "query",
        },
    }
    for name, value in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))
    return folder


@pytest.fixture
def teacher(tmp_path):
    return write_teacher(tmp_path / "teacher")


@torch.no_grad()
def vectors_in_transformers(teacher, sentences):
    inputs = transformers.AutoTokenizer.from_pretrained(teacher)(
        [f"w9 w9 {one}" for one in sentences], return_tensors="pt"
    )
    return F.normalize(transformers.AutoModel.from_pretrained(teacher)(**inputs).last_hidden_state.amax(1))


@pytest.mark.parametrize("is_faulty", [False, True], ids=["packed", "padded"])
def test_the_teachers_own_tokenizer_pooling_and_prompt_are_used(tmp_path, teacher, monkeypatch, is_faulty):
    if is_faulty:
        monkeypatch.setattr("mlm_pretrain.text.sentence_modules.Usage.written", lambda usage, text, kind: text)
    sentences, ours = [spelled(ids) for _, ids in texts(30)], Teacher(str(teacher), tmp_path / "cache")
    assert isinstance(ours._encoder, PackedEncoder) != is_faulty
    found = F.normalize(torch.from_numpy(ours.vectors(sentences)).float())
    expected = F.normalize(vectors_in_transformers(teacher, sentences) - torch.from_numpy(ours._mean).float())
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=0.01, rtol=0)


def test_a_damaged_cache_costs_only_time(tmp_path, teacher):
    (tmp_path / "damaged").write_bytes(b"no database" * 1000)
    whole, damaged = (Teacher(str(teacher), tmp_path / name).vectors(["w5 w6"]) for name in ("whole", "damaged"))
    assert whole.any() and (whole == damaged).all()


def taught(folder, teacher, device=torch.device("cpu"), **settings):  # noqa: B008
    """A learner, and four records' examples with their targets."""
    settings = {"objective": "distillation", "teacher": str(teacher), "mask_rate": 0.3} | settings
    learner = make_learner(folder, device, **settings)
    learner.objective.open(RunFolder(folder / "run"), is_new=True)
    make, rng = learner.objective.example_maker(), np.random.default_rng(0)
    stored = (
        StoredRecord(np.array(one["input_ids"]), None, None, np.array(one["sequence_starts"])) for one in records(4)
    )
    return learner, learner.objective.with_targets([make(one, rng) for one in stored])


def test_fillers_change_neither_term(tmp_path, teacher):
    save_peer(tmp_path / "peer")
    learner, examples = taught(tmp_path / "peer", teacher, dropout=0.0)
    learner.accumulate(prepared := learner.prepare(examples, 0))
    plain, learner._forward._rounds_sizes = learner.buffer.whole.clone(), True
    learner.accumulate(prepared)
    assert (learner.buffer.whole - plain).norm() < 1e-5 * plain.norm()
    assert (learner.buffer.gradient - plain[: len(learner.buffer.gradient)]).abs().max() < 1e-4


def test_the_sampled_loss_is_near_the_exact_one(tmp_path, teacher):
    save_peer(tmp_path / "peer", vocab_size=9000)
    names = "sampled_distillation", "distillation"
    sampled, exact = (train(*taught(tmp_path / "peer", teacher, objective=name, dropout=0.0)) for name in names)
    assert sampled.terms == exact.terms and exact.loss != sampled.loss == pytest.approx(exact.loss, rel=0.02)


@pytest.mark.parametrize("split", [{"batch_size": 4, "grad_accum": 1}, {"batch_size": 1, "grad_accum": 4}])
@pytest.mark.parametrize("family", ["bert", "electra"])
def test_any_split_gives_the_gradient_of_plain_autograd(tmp_path, teacher, family, split):
    peer = save_peer(tmp_path / "peer", family)
    learner, examples = taught(tmp_path / "peer", teacher, dropout=0.0, recipe="stock", **split)
    projection = torch.nn.Linear(32, 512)
    projection.load_state_dict(learner.objective.extras["projection"].state_dict())
    ids, labels, targets = (torch.from_numpy(np.stack([one[n] for one in examples])).view(16, -1) for n in (0, 1, 3))
    output = peer(ids, output_hidden_states=True)
    states, counts = output.hidden_states[-1], (labels != 0).sum(1)
    assert counts.min() == 0, "a text without a label is in neither term"
    loss = F.cross_entropy(output.logits.flatten(0, 1), labels.flatten(), ignore_index=0)
    cosines = [F.cosine_similarity(projection(pooled), targets.float()) for pooled in (states[:, 0], states.mean(1))]
    distance = ((1 - sum(cosines) / 2) * counts).sum() / counts.sum()
    (loss + 100 * distance).backward()

    result = train(learner, examples, lr=0)
    gradients = [p.grad for p in (*peer.parameters(), *projection.parameters()) if p.grad is not None]
    expected = loss.item(), distance.item(), torch.nn.utils.get_total_norm(gradients).item()
    assert (result.loss, result.terms["teacher_loss"], result.grad_norm) == pytest.approx(expected, rel=1e-4)


def test_a_step_never_waits_for_the_device(tmp_path, teacher):
    save_peer(tmp_path / "peer")
    learner, examples = taught(tmp_path / "peer", teacher, META, precision="bf16", batch_size=2, grad_accum=2)
    prepared = learner.prepare(examples, 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
    assert "_flash_attention_backward" in watcher.operations


def test_the_teacher_gets_chinese_without_the_spaces_of_berts_decoder(tmp_path, teacher):
    save_peer(folder := tmp_path / "peer")
    (folder / "vocab.txt").write_text("\n".join([*SPECIAL, *"研究表明，", "gpu", "cards"]) + "\n")
    objective = make_learner(folder, objective="distillation", teacher=str(teacher)).objective
    ids = np.array(objective.model.tokenizer.encode_masked("研究表明，gpu cards研究"))
    assert objective._texts_of(Record(ids, 0 * ids)) == ["研究表明，gpu cards研究"]


def note_encoded(path):
    encode = PackedEncoder.encode

    def noting(self, sentences, dtype):
        with path.open("a") as file:
            file.writelines(json.dumps(sentence) + "\n" for sentence in sentences)
        return encode(self, sentences, dtype)

    PackedEncoder.encode = noting


@pytest.mark.slow
def test_it_learns_resumes_exactly_asks_once_and_loads_in_both_libraries(processes, tmp_path, teacher):
    held_out = write_shard(tmp_path / "held/set", records(30, seed=5))
    settings = {"teacher": teacher, "eval_data": held_out, "checkpoint_every_steps": 10}
    calm, killed = (topics_job(processes, tmp_path / name, **settings) for name in ("calm", "killed"))
    calm.train()
    killed.train(partial(note_encoded, tmp_path / "asked"), faults.die_in_step(25), status=-9)
    killed.train(partial(note_encoded, tmp_path / "asked"), faults.worker_process_after(0))
    assert whole_state(killed) == whole_state(calm) and sum(line["replayed"] for line in calm.metrics) > 240

    asked = [text for text in read_lines(tmp_path / "asked") if len(text.split()) == 4]
    assert sorted(asked) == sorted({spelled(ids) for _, ids in texts(480) + texts(120, seed=5)})
    with closing(sqlite3.connect(calm.run / "replay/teacher.sqlite")) as cache:
        assert cache.execute("SELECT count(*) FROM vectors").fetchone()[0] == len({*asked})

    sentences = [spelled(ids) for _, ids in texts(60, seed=9)]
    theirs, upper = vectors_in_transformers(teacher, sentences).numpy(), np.triu_indices(60, 1)

    def agreement(folder):
        ours = SentenceTransformer(str(folder)).encode(sentences)
        return np.corrcoef((ours @ ours.T)[upper], (theirs @ theirs.T)[upper])[0, 1]

    assert agreement(calm.run / "latest") > agreement(calm.run / "first") + 0.2
    assert calm.metrics[-1]["teacher_loss"] < calm.metrics[0]["teacher_loss"] / 2
    status = json.loads(calm.command("status", calm.run, "--json").finish().out)
    assert status["verdict"]["text"].startswith("Better than its start. Held-out agreement with the teacher went from")
    calm.command("export", calm.run, "--to", tmp_path / "model").finish()
    _, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not report["missing_keys"] and "| Teacher |" in (tmp_path / "model/README.md").read_text()
    assert "was started with --teacher" in calm.train(teacher=write_teacher(tmp_path / "other"), status=2).log


@pytest.mark.slow
def test_two_ranks_have_the_gradient_of_one(processes, tmp_path, teacher):
    one, two = (topics_job(processes, tmp_path / name, 25, teacher=teacher, lr=0.0) for name in ("one", "two"))
    one.train()
    train_ranks(two, 2)
    for key in ("loss", "teacher_loss", "grad_norm"):
        assert [line[key] for line in two.metrics] == pytest.approx([line[key] for line in one.metrics], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "causal"}, "--teacher is for a masked model"),
        ({"teacher": "no/such/folder"}, "--teacher: no/such/folder: no such file"),
    ],
)
def test_what_cannot_be_taught_is_refused(processes, tmp_path, teacher, settings, message):
    job = topics_job(processes, tmp_path / "job", 8, **{"teacher": teacher} | settings)
    assert message in job.train(status=2).log and (job.spool / "train.json").exists()


def test_a_cross_encoder_is_refused(tmp_path, teacher):
    transformers.AutoModelForSequenceClassification.from_pretrained(teacher).save_pretrained(tmp_path / "ranker")
    with pytest.raises(UserError, match="a classifier or a cross-encoder"):
        Teacher(str(tmp_path / "ranker"), tmp_path / "cache")


@pytest.mark.slow
def test_a_teacher_of_another_language_is_refused_and_no_text_is_lost(processes, tmp_path, teacher):
    job = topics_job(processes, tmp_path / "job", 24, teacher=write_teacher(tmp_path / "foreign", range(5, 12)))
    assert "does not know the language of this text" in job.train(status=2).log
    job.train(teacher=teacher)
    assert sum(line["samples"] for line in job.metrics) == 24


LANGUAGES = {
    "english": "The kinase phosphorylates p53 at Ser15, and my card still hasn't arrived after 2 weeks.",
    "chinese": "研究表明，这种激酶可以磷酸化多种底物，而我的银行卡两周后仍未寄到。",
    "russian": "Исследование показало, что моя банковская карта так и не пришла через две недели.",
    "arabic": "أظهرت الدراسة أن بطاقتي المصرفية لم تصل بعد مرور أسبوعين.",
}


@pytest.mark.slow
@pytest.mark.network
def test_a_published_english_teacher_reads_only_english(tmp_path):
    teacher = Teacher("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "cache")
    assert teacher.vectors([*LANGUAGES.values()]).any(1).tolist() == [True, False, False, False]

"""The embedding objective, against sentence-transformers and plain autograd."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

from mlm_pretrain.models.embedder import Embedder
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.objectives.neighbours import key_of
from mlm_pretrain.objectives.retrieval_score import retrieval_score
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text.crops import Role
from mlm_pretrain.text.records import StoredRecord
from tests import faults
from tests.distributed.launching import train_ranks
from tests.embedders import as_record, pairs, passages, save_embedder, write_collection
from tests.models.samples import CPU, make_learner, same_tensors, train
from tests.shards import write_shard
from tests.stream.runs import continual, whole_state
from tests.support import read_lines
from tests.topics import spelled, texts
from tests.training.test_meta import META, Watcher

SENTENCES = [spelled(ids[: 1 + 3 * n]) for n, (_, ids) in enumerate(texts(9, length=30))] + ["W5 [SEP] unknown "]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder") / "model")


def our_vectors(folder, sentences, role):
    embedder = Embedder(load_model(folder))
    return embedder.embed(choose_scoring_forward(embedder.model, CPU), embedder.examples(sentences, role))


@pytest.mark.parametrize(
    "kind",
    [
        *({"mode": mode} for mode in ("cls", "max", "weightedmean", "lasttoken", ("mean_sqrt_len_tokens", "max"))),
        {"dense": True, "include_prompt": False},
        {"family": "electra", "embedding_size": 16},
    ],
    ids=str,
)
def test_a_saved_model_has_the_vectors_that_sentence_transformers_gives(tmp_path, kind):
    source = save_embedder(tmp_path / "source", **kind)
    (saved := tmp_path / "saved").mkdir()
    Snapshot.of(load_model(source)).write(saved)
    for theirs in (SentenceTransformer(str(source)), SentenceTransformer(str(saved))):
        for role, encode in ((Role.QUESTION, theirs.encode_query), (Role.ANSWER, theirs.encode_document)):
            torch.testing.assert_close(our_vectors(saved, SENTENCES, role), encode(SENTENCES, convert_to_tensor=True))


def stored(record):
    columns = (np.array(record[key]) if key in record else None for key in ("sequence_starts", "roles"))
    return StoredRecord(np.array(record["input_ids"]), None, None, *columns)


def begun(model, folder, earlier=(), device=CPU, **settings):
    """A learner that has been given the `earlier` records, and a function from records to a step's examples."""
    learner, run = make_learner(model, objective="embedding", dropout=0.0, **settings), RunFolder(folder)
    folder.mkdir(exist_ok=True)
    Checkpoints(run).keep_first(Snapshot.of(learner.model).write)
    (buffer := ReplayBuffer(run.replay, BufferExtent())).offer(
        [stored(one).plain() for one in earlier], np.random.default_rng(0)
    )
    (objective := learner.objective).open(run, is_new=True)
    objective.begin(buffer, torch.float32)
    make = objective.example_maker()
    if device != CPU:
        learner = make_learner(model, device, objective="embedding", dropout=0.0, precision="bf16", **settings)
    return learner, lambda records: objective.with_targets(
        [make(stored(one), np.random.default_rng(0)) for one in records]
    )


A, B, C, D, E, F_, G, H = ([10 * n + 5, 10 * n + 6, 10 * n + 7] for n in range(8))
# A has two answers, B is asked for twice, C is known to answer D, and one negative is a right answer.
STEP = [as_record((A, B, H), (A, C)), as_record((D, B)), as_record((E, F_, G), (G, H, A)), as_record((H, G))]
EARLIER = [as_record((D, C))]


@pytest.mark.parametrize("split", [{"batch_size": 4}, {"batch_size": 1, "grad_accum": 4}])
def test_each_text_of_a_pair_must_find_the_other_among_all_that_are_not_known_to_be_right(tmp_path, model, split):
    learner, examples_of = begun(model, tmp_path, EARLIER, recipe="stock", **split)
    theirs = SentenceTransformer(str(model)).eval()
    every = [(A, B, H), (A, C), (D, B), (E, F_, G), (G, H, A), (H, G)]
    right = [pair[:2] for pair in [*every, (D, C)]]

    def vector(ids, kind):
        return theirs(theirs.preprocess([spelled(ids)], prompt=theirs.prompts[kind]))["sentence_embedding"][0]

    def loss(own, kind, partner, others, other_kind):
        rivals = [one for one in others if one != own and (own, one) not in right and (one, own) not in right]
        cosines = torch.stack([vector(own, kind) @ vector(one, other_kind) for one in (partner, *rivals)])
        return F.cross_entropy(20 * cosines, torch.tensor(0))

    questions, answers = [pair[0] for pair in every], [text for pair in every for text in pair[1:]]
    total = sum(
        loss(q, "query", a, answers, "document") + loss(a, "document", q, questions, "query") for q, a, *_ in every
    )
    (expected := total / sum(map(len, every))).backward()
    norm = torch.nn.utils.get_total_norm([one.grad for one in theirs.parameters() if one.grad is not None])
    result = train(learner, examples_of(STEP), lr=0)
    assert (result.loss, result.grad_norm) == pytest.approx((expected.item(), norm.item()), rel=1e-4)


def test_copies_of_a_long_text_are_known_wherever_they_were_cut():
    text = np.arange(300)
    assert key_of(text) == key_of(text[:170]) != key_of(text[1:])


def test_a_crop_is_drawn_towards_passages_of_its_topic(tmp_path, model):
    learner, examples_of = begun(model, tmp_path, passages(64), batch_size=32)
    examples, topics = examples_of(passages(32, seed=5)), torch.arange(32) % 8
    wanted = F.normalize(torch.tensor(np.array([one.targets[:32] for one in examples])).float())
    own = learner.objective._embedder.embed(learner.scoring_forward, examples)

    def lead(vectors):
        cosines, is_alike = vectors @ vectors.T, topics[:, None] == topics
        return (cosines[is_alike & ~torch.eye(32, dtype=bool)].mean() - cosines[~is_alike].mean()) / cosines.std()

    assert lead(wanted) > lead(own) + 0.1
    assert train(learner, examples, lr=0).loss == pytest.approx(
        20 * (1 - (wanted * own).sum(1)).mean().item(), rel=1e-3
    )


def test_text_and_pairs_may_share_a_step(tmp_path, model):
    learner, examples_of = begun(model, tmp_path, passages(16), batch_size=2, grad_accum=4)
    apart = [train(learner, examples_of(records), lr=0).record_losses for records in (STEP, passages(3))]
    together = train(learner, examples_of(STEP + passages(3)), lr=0).record_losses
    assert together == pytest.approx(apart[0] + apart[1], rel=1e-3)


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_teacher_chooses_among_the_nearest_passages(tmp_path, model, kind):
    getattr(transformers, kind).from_pretrained(model, num_labels=1).save_pretrained(teacher := tmp_path / "teacher")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(teacher)
    learner, examples_of = begun(model, tmp_path / "taught", passages(40), teacher=str(teacher))
    examples_of(passages(1))
    near, crop = learner.objective._near, np.array(passages(1, seed=3)[0]["input_ids"][1:9])
    vector = near._first.embed(near._forward, [near._first.cropper.record([(Role.SHORT_CROP, crop)])])
    chosen = [spelled(near._passages[number]) for number in near._nearest([crop], vector)[0]]
    scores, near._teacher = near._teacher.scores, None
    untaught = [spelled(near._passages[number]) for number in near._nearest([crop], vector)[0]]
    assert chosen != untaught and scores(spelled(crop), chosen).sum() > scores(spelled(crop), untaught).sum()


@pytest.mark.parametrize("records", [STEP, passages(4)], ids=["pairs", "text"])
def test_a_step_never_waits_for_the_device(tmp_path, model, records):
    learner, examples_of = begun(model, tmp_path, passages(8), META, batch_size=2, grad_accum=2)
    prepared = learner.prepare(examples_of(records), 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
    assert "_flash_attention_backward" in watcher.operations


def test_the_score_is_by_the_logarithm_of_the_rank_and_falls_as_unlike_text_moves():
    roles = torch.tensor([Role.SHORT_CROP, Role.LONG_CROP] * 4 + [Role.UNLIKE] * 20)
    torch.manual_seed(0)
    first = torch.cat([torch.eye(4).repeat_interleave(2, 0), F.normalize(torch.randn(20, 4))])
    second_best, moved, numbers = first.clone(), first.clone(), torch.arange(28)
    second_best[0], moved[8:] = torch.tensor([0.6, 0.8, 0, 0]), F.normalize(torch.randn(20, 4))
    scores = [retrieval_score(one, roles, numbers, first)["score"] for one in (first, second_best, moved)]
    assert scores == [pytest.approx(1), pytest.approx((3 + 1 / 2) / 4), pytest.approx(0.9, abs=0.02)]
    assert retrieval_score(torch.ones(28, 4) / 2, roles, numbers, None)["score"] == pytest.approx(0, abs=1e-6)


def job_on(processes, folder, model, records, held_out, **settings):
    usual = {"batch_size": 8, "grad_accum": 2, "lr": 1e-3, "checkpoint_every_steps": 10}
    job = continual(processes, folder, **usual | settings, eval_data=write_shard(folder / "held/set", held_out))
    job.settings["model"] = model
    write_shard(job.spool / "train", records)
    return job


def in_pairs(count, seed=0):
    return [as_record(*pairs(2 * count, seed)[start : start + 2]) for start in range(0, 2 * count, 2)]


def verdict_of(job):
    return json.loads(job.command("status", job.run, "--json").finish().out)["verdict"]["text"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [passages, in_pairs])
def test_it_learns_resumes_exactly_and_loads_in_sentence_transformers(processes, tmp_path, model, make):
    calm, killed = (
        job_on(processes, tmp_path / name, model, make(96), make(48, seed=5)) for name in ("calm", "killed")
    )
    calm.train()
    killed.train(faults.die_in_step(25), status=-9)
    (killed.run / "replay/passages.sqlite").unlink()
    killed.train(faults.worker_process_after(0))
    assert whole_state(killed) == whole_state(calm)
    assert verdict_of(calm).startswith("Better than its start. Held-out retrieval score went from")

    calm.command("export", calm.run, "--to", tmp_path / "out").finish()
    topics, sentences = zip(*((topic, spelled(ids)) for topic, ids in texts(80, seed=9)), strict=True)

    def found(folder):
        vectors = SentenceTransformer(str(folder)).encode_query(sentences, convert_to_tensor=True)
        torch.testing.assert_close(our_vectors(folder, sentences, Role.QUESTION), vectors)
        nearest = (vectors @ vectors.T).topk(6).indices[:, 1:]
        return (torch.tensor(topics)[nearest] == torch.tensor(topics)[:, None]).float().mean()

    assert found(tmp_path / "out") > found(model) + 0.1
    assert "stored vectors must be computed again" in (tmp_path / "out/README.md").read_text()
    assert not any("predictions" in name for name in load_file(tmp_path / "out/model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"max_steps": 12}, {"continual": False, "max_steps": 6}], ids=str)
def test_a_run_that_beats_nothing_ends_with_the_first_models_weights(processes, tmp_path, model, settings):
    job = job_on(processes, tmp_path, model, in_pairs(48), [as_record((A, B))], **settings)  # The only answer is found.
    job.train()
    assert same_tensors(*(load_file(job.run / name / "model.safetensors") for name in ("latest", "first")))
    assert "took all of these weights from the first model" in verdict_of(job)
    assert (
        "objective" not in job.settings
        and json.loads((job.run / "settings.json").read_text())["objective"] == "embedding"
    )


@pytest.mark.slow
def test_two_ranks_have_the_gradient_of_one(processes, tmp_path, model):
    records = in_pairs(9) + passages(16)
    one, two = (
        job_on(processes, tmp_path / name, model, records, passages(8), lr=0.0, replay=0) for name in ("one", "two")
    )
    for job in (one, two):
        write_shard(job.spool / "train_z", passages(40, seed=2))
    one.train()
    train_ranks(two, 2)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in two.metrics] == pytest.approx([line[key] for line in one.metrics], rel=1e-3)


@pytest.mark.slow
def test_a_model_that_diverges_is_not_saved(processes, tmp_path, model):
    job = job_on(processes, tmp_path, model, passages(400), passages(48, seed=5))
    job.train(max_steps=60)
    good = job.weights
    write_shard(job.spool / "more", passages(400, seed=1))
    assert "the model went bad" in job.train(lr=30.0, max_steps=200, status=2).log and job.weights == good


@pytest.mark.slow
def test_masks_stay_a_choice_and_the_verdict_says_what_they_do(processes, tmp_path, model):
    job = job_on(processes, tmp_path, model, passages(32), passages(8), max_steps=3)
    assert "of the MLM head, which start anew" in job.train(objective="mlm").log
    job.train(max_steps=4)  # It goes on with its own objective.
    assert "predicting masks makes its vectors worse" in verdict_of(job)


@pytest.mark.slow
def test_one_command_takes_a_collection_without_its_queries_and_steers_by_them(processes, tmp_path, model):
    write_collection(collection := tmp_path / "collection", documents=300)
    job = continual(processes, tmp_path / "job")
    shutil.rmtree(job.spool)
    words = (
        "train",
        collection,
        f"--task={collection}",
        f"--model={model}",
        f"--out={job.run}",
        "--no-screen",
        "--no-clean",
    )
    done = job.command(*words, "--max-steps=10", "--max-length=24").finish()
    assert "queries.jsonl" not in json.dumps(job.ledger) + done.log and "BM25: nDCG@10" in done.log
    first, *_, last = (line for line in read_lines(job.run / "eval.jsonl") if line["name"] == "your task")
    found = json.loads(job.command("eval", job.run, "--data", collection, "--json").finish().out)["retrieval"]
    assert found == last["retrieval"] and found["first model"]["nDCG@10"] == first["score"]
    assert f"On your task, {first['score']:.1f} to {last['score']:.1f}." in done.out

"""Small embedding models, with the files that sentence-transformers itself writes."""

import json
import random

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.models.samples import save_peer, write_vocabulary
from tests.shards import CLS, SEP
from tests.topics import spelled, texts

PROMPTS = {"query": "w117 ", "document": "w118 w119 "}


def save_embedder(folder, family="bert", mode="mean", *, dense=False, include_prompt=True, limit=20, **shape):
    """Without a head for masks, as they are published."""
    save_peer(peer := folder.with_name(f"{folder.name}-peer"), family, **shape)
    write_vocabulary(peer)
    transformers.BertTokenizer(str(peer / "vocab.txt")).save_pretrained(peer)
    parts = [modules.Transformer(str(peer), max_seq_length=limit), modules.Pooling(32, mode, include_prompt)]
    torch.manual_seed(0)
    parts += [modules.Dense(32, 16)] * dense + [modules.Normalize()]
    SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu").save(str(folder), create_model_card=False)
    (backend := tokenizers.Tokenizer.from_file(file := str(folder / "tokenizer.json"))).enable_padding(length=12)
    backend.enable_truncation(12)  # The published MiniLM's file asks for both, which nothing heeds.
    backend.save(file)
    return folder


def passages(count, seed=0):
    """Records of one text each, whose words are of one topic."""
    return [{"input_ids": [CLS, *ids, SEP]} for _, ids in texts(count, seed, length=16)]


def as_record(*pairs):
    ids, starts = [CLS], []
    for text in (text for pair in pairs for text in pair):
        starts.append(len(ids))
        ids += [*text, SEP]
    return {
        "input_ids": ids,
        "sequence_starts": starts[1:],
        "roles": [n + 1 for pair in pairs for n in range(len(pair))],
    }


def pairs(count, seed=0):
    """Each is two texts of one topic."""
    return [
        (first, second) for (_, first), (_, second) in zip(texts(count, seed), texts(count, seed + 99), strict=True)
    ]


def write_collection(folder, documents=40, queries=16):
    """In BEIR's layout, with grades, a copy of a document, and a judged document that the corpus lacks."""
    (folder / "qrels").mkdir(parents=True)
    corpus, asked, rng = texts(documents, 1, length=10), texts(queries, 2), random.Random(0)
    corpus[1] = corpus[0]
    rows = ({"_id": f"d{n}", "title": "w5" * (n > 30), "text": spelled(ids)} for n, (_, ids) in enumerate(corpus))
    (folder / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rows = ({"_id": f"q{n}", "text": spelled(ids)} for n, (_, ids) in enumerate(asked))
    (folder / "queries.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    qrels = {
        f"q{n}": {f"d{m}": rng.randrange(3) for m, (its, _) in enumerate(corpus) if its == topic}
        for n, (topic, _) in enumerate(asked[:-1])
    }
    qrels["q0"] |= {"gone": 2, "d0": 2, "d1": 0}
    lines = (f"{query}\t{document}\t{grade}\n" for query in qrels for document, grade in qrels[query].items())
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return qrels

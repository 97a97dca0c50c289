"""Short texts on eight topics, each with its own words, which a model can learn from their company alone."""

import json
import random

from tests.shards import CLS, SEP, write_shard
from tests.stream.runs import continual, pretrain

TOPICS, WORDS = 8, 14


def texts(count, seed=0, length=4, topics=TOPICS):
    """Each as its topic and its ids."""
    rng = random.Random(seed)
    return [(n % topics, [5 + n % topics * WORDS + rng.randrange(WORDS) for _ in range(length)]) for n in range(count)]


def spelled(ids):
    return " ".join(f"w{number}" for number in ids)


def records(count, seed=0, topics=TOPICS):
    """Of four texts each, as the producer packs them."""
    every = [ids for _, ids in random.Random(seed).sample(texts(4 * count, seed, topics=topics), 4 * count)]
    packed = ([token for ids in every[start : start + 4] for token in (*ids, SEP)] for start in range(0, len(every), 4))
    return [{"input_ids": [CLS, *ids], "sequence_starts": [6, 11, 16]} for ids in packed]


def write_task(path, count=80):
    rows = ({"text": spelled(2 * ids), "label": f"topic {topic}"} for topic, ids in texts(count, seed=1, length=1))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def topics_job(processes, folder, count=120, topics=TOPICS, **settings):
    job = continual(processes, folder, **{"batch_size": 8, "grad_accum": 2, "dropout": 0.0} | settings)
    write_shard(job.spool / "train", records(count, topics=topics))
    return pretrain(job)

"""Runs for status and report to look at."""

import io
import json
import random
from contextlib import redirect_stdout

from mlm_pretrain.cli import main
from tests.shards import CLS, MASK, SEP, fill, write_shard


def always(word):
    """A record whose masks all hide one word."""
    return {"input_ids": [CLS, *[MASK] * 20, SEP], "masked_lm_labels": [0, *[word] * 20, 0]}


def words_of(job, *flags):
    with redirect_stdout(io.StringIO()) as out:
        assert main(["status", str(job.run), *flags]) == 0
    return out.getvalue()


def status_of(job):
    return json.loads(words_of(job, "--json"))


def train_with_an_odd_shard(job, name="odd", source="forum", **changes):
    """Twenty shards of four steps, and then one that is flagged."""
    for number in range(20):
        write_shard(job.spool / f"usual {number}", [always(7)] * 16, source="books")
    job.train(**changes)
    write_shard(job.spool / name, [always(50)] * 16, source=source)
    job.train(**changes)


def lengthen(job, steps, steps_a_shard, spike_at=None):
    """Train one step, and repeat its lines for `steps` of one second each, a quarter of it waiting."""
    fill(job.spool, [4])
    job.train(max_steps=2 * steps)
    (step,), (shard,), rng = job.metrics, job.ledger, random.Random(0)
    step |= {"tokens": 5000, "labels": 700, "seconds": 1.0, "wait_seconds": 0.25}
    with (job.run / "metrics.jsonl").open("w") as file:
        for number in range(1, steps + 1):
            loss = 19.0 if number == spike_at else 2 + 5 / (1 + number / 5000) + rng.uniform(-0.1, 0.1)
            print(json.dumps(step | {"step": number, "loss": loss}), file=file)
    with (job.run / "shards.jsonl").open("w") as file:
        for claim, last in enumerate(range(steps_a_shard, steps + 1, steps_a_shard), 1):
            span = {"first_step": last - steps_a_shard + 1, "last_step": last, "loss": 2 + 5 / (1 + last / 5000)}
            print(json.dumps(shard | span | {"name": f"train_{claim:06d}", "claim": claim}), file=file)

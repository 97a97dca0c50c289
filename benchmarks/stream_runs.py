"""The ways of training that stream.py compares, and one run of each."""

import logging
import math
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

from contest import ALL_OF_IT, flags, run_python, score

from mlm_pretrain import TrainConfig, train
from mlm_pretrain.config.train import REPLAY
from mlm_pretrain.models.export import export
from mlm_pretrain.run.checkpoints import read_progress
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.spool.writer import ShardWriter, encode
from mlm_pretrain.text.tokenizer import Tokenizer

BATCH, LENGTH, BLENDS = 16, 128, (0.3, 0.6)


class Way(NamedTuple):
    settings: dict
    in_turn: bool = True  # If not, all the text is there from the start.
    passes: float | None = None  # over the text, for a run whose rate decays until its last step
    anchored: bool = False


WAYS = {
    "shuffled": Way({}, in_turn=False, passes=1 / (1 - REPLAY)),  # as many steps as `continual` takes
    "in-turn": Way({}, passes=1),
    "continual": Way({"continual": True}),
    "anchor": Way({"continual": True}, anchored=True),
}


class Stage:
    """The texts, as records to train on and as held-out shards. No record is in both."""

    def __init__(self, folder, domains, anchor, general, model, lr, records, held_out):
        self.folder, self.model, self.lr = folder, model, lr
        self._fingerprint = Tokenizer.load(model).fingerprint
        texts = {path.stem: self._produce(path) for path in domains}
        if short := [name for name, text in texts.items() if len(text) < records + held_out]:
            raise SystemExit(f"{', '.join(short)}: too little text for {records + held_out} records.")
        self.domains = {name: text[held_out : held_out + records] for name, text in texts.items()}
        self.anchor = self.write(folder / "anchor", self._produce(anchor))
        texts["general"] = self._produce(general)
        self.held_out = [str(self.write(folder / "held" / name, text[:held_out])) for name, text in texts.items()]
        self.before = self.score(model)

    def write(self, spool, records, name="text"):
        spool.mkdir(parents=True, exist_ok=True)
        writer = ShardWriter(spool / name)
        for record in records:
            writer.add(record)
        writer.finish(objective=self.objective, tokenizer_fingerprint=self._fingerprint)
        return spool

    def score(self, folder):
        losses = score(folder, self.held_out, LENGTH)
        return {Path(path).name: round(loss, 4) for path, loss in zip(self.held_out, losses, strict=True)}

    def _produce(self, text):
        """Without masks, so that each pass and each replay gets new ones of the same kind."""
        spool = Path(tempfile.mkdtemp(dir=self.folder))
        options = flags(spool=spool, tokenizer=self.model, max_length=LENGTH, mask="none", max_ready=10**6)
        run_python("-m", "producer", text, *options, *ALL_OF_IT)
        records = []
        for shard in map(Shard, find_stems(spool)):
            self.objective = shard.objective.name
            for ids, _, word_starts in shard:
                starts = {} if word_starts is None else {"word_starts": word_starts.tolist()}
                records.append(encode({"input_ids": ids.tolist()} | starts))
        records.sort()
        random.Random(0).shuffle(records)
        return records


def run(stage, plan):
    import torch

    torch.set_num_threads(1)
    logging.basicConfig(level=logging.ERROR)
    way, domains = WAYS[plan["way"]], list(stage.domains.items())[:: -1 if plan["order"] == "backward" else 1]
    settings = {"model": stage.model, "lr": stage.lr, "seed": plan["seed"], "device": "cpu", "precision": "fp32"}
    settings["mask_rate"] = 0.15  # as the producer's, so that new and replayed records are masked alike
    settings |= {"batch_size": BATCH, "grad_accum": 1, "exit_when_idle": 0, "continual": False, **way.settings}
    arrivals = [[domain] for domain in domains] if way.in_turn else [domains]
    if way.passes:
        everything = [record for _, records in domains for record in records]
        settings["max_steps"] = round(way.passes * len(everything) / BATCH)
        if not way.in_turn:  # A shard for each pass. The trainer shuffles it.
            arrivals = [[(f"pass-{number}", everything) for number in range(math.ceil(way.passes))]]
    if way.anchored:
        settings["anchor"] = stage.anchor

    with tempfile.TemporaryDirectory(dir=stage.folder) as scratch:
        spool, out = Path(scratch, "spool"), RunFolder(Path(scratch, "run"))
        for shards in arrivals:
            for name, records in shards:
                stage.write(spool, records, name)
            latest = train(TrainConfig(spool=spool, out=out.path, **settings))
        models = {"": latest}
        if way.anchored:
            for share in BLENDS:
                models[f"blend {share}"] = Path(scratch, f"blend-{share}")
                export(out, models[f"blend {share}"], blend=share)
        losses = {name: stage.score(folder) for name, folder in models.items()}
        return plan | {"steps": read_progress(latest).step, "before": stage.before, "models": losses}

"""A corpus as time_to_loss.py uses it: produced into spools, trained on, and scored on held-out text."""

import math
import shutil

from contest import ALL_OF_IT, flags, run_ours, run_python
from peers import held_out_loss, records_in, transformers_loss
from transformers import AutoModelForMaskedLM
from transformers.utils import logging

BATCH, LENGTH, HELD_OUT_SHARE = 32, 128, 0.05

logging.set_verbosity_error()
logging.disable_progress_bar()


class Corpus:
    """Enough for `steps` steps. A tokenizer of `vocabulary` tokens is trained on the texts."""

    def __init__(self, folder, texts, steps, vocabulary):
        self.folder, self.texts, self.tokenizer = folder, texts, str(folder / "tokenizer")
        once = self._produce_texts("once", train_tokenizer=vocabulary)
        self.held_out = self._produce("held-out", folder / "once-held-out.jsonl")  # with fixed 15% masks
        self._passes = math.ceil(steps * BATCH / len(records_in(once))) + 1

    def spool(self, mask):
        """The training text, as `mlm-produce --mask` leaves it."""
        if not (self.folder / mask).exists():
            self._produce_texts(mask, mask=mask, passes=self._passes)
        return self.folder / mask

    def train(self, model, **options):
        """The seconds of the whole `train` command, and the held-out loss as transformers computes it afterwards."""
        shape = {
            "model": model,
            "tokenizer": self.tokenizer,
            "max_length": LENGTH,
            "batch_size": BATCH,
            "grad_accum": 1,
        }
        run = run_ours(self.spool("none"), self.folder / "ours", **shape, **options)
        trained = AutoModelForMaskedLM.from_pretrained(self.folder / "ours" / "run" / "latest")
        loss = held_out_loss(trained, transformers_loss(trained), records_in(self.held_out), "cpu")
        shutil.rmtree(self.folder / "ours")
        return run.seconds, loss

    def _produce_texts(self, spool, **options):
        held_out = {"held_out": HELD_OUT_SHARE, "held_out_file": self.folder / f"{spool}-held-out.jsonl"}
        return self._produce(spool, *self.texts, **held_out, **options)

    def _produce(self, spool, *inputs, **options):
        options |= {"spool": self.folder / spool, "tokenizer": self.tokenizer, "max_length": LENGTH}
        run_python("-m", "producer", *inputs, *ALL_OF_IT, *flags(max_ready=10**6, **options))
        return self.folder / spool

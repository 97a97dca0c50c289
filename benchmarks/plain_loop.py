"""Continue a masked model with a plain transformers loop until a deadline. continue_pretraining.py starts this file.

Its schedule follows the clock, so that the rate has decayed to zero when the time is up, however fast the machine is.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import torch
from peers import records_in, transformers_loss
from torch.utils.data import DataLoader
from transformers import AutoModelForMaskedLM, AutoTokenizer

from mlm_pretrain.training.device import choose_precision

WARMUP_SHARE = 0.025


def train(options):
    torch.manual_seed(0)
    bf16 = choose_precision("auto", torch.device("cpu")) == "bf16"
    model = AutoModelForMaskedLM.from_pretrained(options.model, attn_implementation="sdpa").train()
    loss_of = transformers_loss(model)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), eps=1e-6, fused=True)
    loader = DataLoader(records_in(options.shards), options.batch_size, shuffle=True)
    started = time.time()
    for ids, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        if (now := time.time()) >= options.deadline:
            break
        done = (now - started) / (options.deadline - started)
        optimizer.param_groups[0]["lr"] = options.lr * min(done / WARMUP_SHARE, (1 - done) / (1 - WARMUP_SHARE))
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = loss_of(ids, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "tokens": ids.count_nonzero().item()}))
    model.save_pretrained(options.out)
    AutoTokenizer.from_pretrained(options.model).save_pretrained(options.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--shards", type=Path, required=True, help="a folder of labelled shards")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--deadline", type=float, required=True, help="in seconds since the epoch")
    train(parser.parse_args())

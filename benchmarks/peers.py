"""The training loops that we compare with, each as its own users would write it. The benchmarks start this file.

Each reads a folder of labelled or causal shards, and prints a JSON line for each step: its real tokens and seconds.
"""

import argparse
import json
import shelve
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import ConcatDataset, DataLoader, Dataset


class Shard(Dataset):
    def __init__(self, manifest):
        self.size = json.loads(manifest.read_text())["samples_num"]
        self.records = shelve.open(manifest.with_suffix(""), "r")  # noqa: SIM115

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        record = self.records[str(index)]
        return torch.tensor(record["input_ids"]), torch.tensor(record.get("masked_lm_labels", record["input_ids"]))


def records_in(folder):
    return ConcatDataset([Shard(manifest) for manifest in sorted(folder.glob("*.json"))])


def stock(config, options):
    """What bert4torch's example trainer does: its default BERT, logits everywhere, Adam with coupled decay."""
    from bert4torch.models import build_transformer_model
    from bert4torch.optimizers import get_linear_schedule_with_warmup

    model = build_transformer_model(**config, segment_vocab_size=0, with_mlm=True, verbose=0).to(options.device)
    spared = {name: "bias" in name or "LayerNorm.weight" in name for name, _ in model.named_parameters()}
    groups = [
        {"params": [p for name, p in model.named_parameters() if spared[name] == kind], "weight_decay": decay}
        for kind, decay in ((False, 0.01), (True, 0.0))
    ]
    optimizer = torch.optim.Adam(groups, lr=0.00176)

    def loss(ids, labels):
        return F.cross_entropy(model([ids])[-1].flatten(0, 1), labels.flatten(), ignore_index=0)

    return model, loss, optimizer, get_linear_schedule_with_warmup(optimizer, options.warmup_steps, options.steps)


def transformers(config, options):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, get_linear_schedule_with_warmup

    shape = AutoConfig.for_model(**{"model_type": "bert", "use_cache": False} | config)
    auto = AutoModelForCausalLM if (causal := shape.model_type == "gpt2") else AutoModelForMaskedLM
    model = auto.from_config(shape, attn_implementation="sdpa").to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, options.warmup_steps, options.steps)
    loss = (lambda ids, labels: model(ids, labels=labels).loss) if causal else transformers_loss(model)
    return model, loss, optimizer, schedule


def transformers_loss(model):
    return lambda ids, labels: model(ids, (ids != 0).long(), labels=labels.where(labels != 0, -100)).loss


def expert(config, options):
    """transformers with all that an expert adds. The head sees labelled positions only, and all is compiled.

    On a CPU it has our settings of the process, such as the allocator's. It has no mask where none is needed.
    """
    from mlm_pretrain.hardware.device import tune

    if options.device == "cpu":
        tune(torch.device("cpu"))
    model, _, optimizer, schedule = transformers(config, options)
    if config.get("model_type") == "gpt2":
        forward = torch.compile(model)
        return model, lambda ids, labels: forward(ids, labels=labels).loss, optimizer, schedule
    body = torch.compile(model.base_model)
    logits = model.cls if hasattr(model, "cls") else torch.nn.Sequential(model.head, model.decoder)
    head = torch.compile(lambda hidden, labels: F.cross_entropy(logits(hidden), labels), dynamic=True)

    def loss(ids, labels):
        labelled = labels.flatten().nonzero()[:, 0]
        hidden = body(ids, None if ids.all() else (ids != 0).long()).last_hidden_state
        return head(hidden.flatten(0, 1)[labelled], labels.flatten()[labelled])

    return model, loss, optimizer, schedule


PEERS = {peer.__name__: peer for peer in (stock, transformers, expert)}


@torch.no_grad()
def held_out_loss(model, loss, records, device):
    model.eval()
    total = count = 0
    for ids, labels in DataLoader(records, 32):
        total += loss(ids.to(device), labels.to(device)).item() * labels.count_nonzero().item()
        count += labels.count_nonzero().item()
    model.train()
    return total / count


def train(options):
    torch.manual_seed(options.seed)
    if options.device != "cpu":
        torch.set_float32_matmul_precision("high")  # TF32, as in our trainer
    model, loss, optimizer, schedule = PEERS[options.peer](json.loads(options.config.read_text()), options)
    model.train()
    ahead = {} if options.device == "cpu" else {"num_workers": 1, "pin_memory": True}
    batches = iter(DataLoader(records_in(options.shards), options.batch_size, shuffle=True, **ahead))
    for step in range(1, options.steps + 1):
        started, tokens = time.perf_counter(), 0
        for _ in range(options.grad_accum):
            ids, labels = next(batches)
            tokens += ids.count_nonzero().item()
            with torch.autocast(torch.device(options.device).type, torch.bfloat16, options.precision == "bf16"):
                value = loss(*(tensor.to(options.device, non_blocking=True) for tensor in (ids, labels)))
            (value / options.grad_accum).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        line = {"step": step, "loss": value.item(), "tokens": tokens, "seconds": time.perf_counter() - started}
        if options.device != "cpu":
            line["gpu_bytes"] = torch.cuda.max_memory_allocated()
        if options.held_out and (step % options.eval_every == 0 or step == options.steps):
            started = time.perf_counter()
            line["held_out_loss"] = held_out_loss(model, loss, records_in(options.held_out), options.device)
            line["eval_seconds"] = time.perf_counter() - started
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--shards", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--warmup-steps", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=7)
    parser.add_argument("--grad-accum", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--held-out", type=Path, help="a folder of shards to evaluate on")
    parser.add_argument("--eval-every", type=int, default=100)
    train(parser.parse_args())

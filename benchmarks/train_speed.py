"""Real tokens a second of `mlm-pretrain train` in steady state, beside its peers. Run it on an idle machine.

Every contestant is a process of its own, with the same records, threads and precision. They take turns.
"""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from contest import print_table, run_ours, run_peer, run_python, spread, write_peer_config

from mlm_pretrain.config.families import FAMILIES, SIZES
from mlm_pretrain.spool.writer import ShardWriter, encode
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.tokenizer import Tokenizer
from mlm_pretrain.text.vocabulary import SPECIAL_TOKENS

VOCABULARY, LONGEST, SHORTEST, MASK_RATE = 21_128, 512, 308, 0.15
CAUSAL_VOCABULARY = 50_257
PEERS = ["expert", "transformers", "stock"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objective", choices=["mlm", "causal"], default="mlm", help="causal trains a GPT-2")
    parser.add_argument("--family", choices=["bert", "modernbert"], default="bert", help="of a masked model")
    parser.add_argument("--length", type=int, default=LONGEST, help="of a masked model's full records")
    parser.add_argument("--size", choices=SIZES, help="default: mini on a CPU, base on a GPU")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: fp32 on a CPU, bf16 on a GPU")
    parser.add_argument("--padded", action="store_true", help="records of uneven length, with 20%% padding")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant gets")
    parser.add_argument("--steps", type=int, help="timed steps in a turn (default: 5 on a CPU, 30 on a GPU)")
    parser.add_argument("--warm-steps", type=int, help="steps before those (default: 3 on a CPU, 10 on a GPU)")
    parser.add_argument("--dropout", type=float, default=0.1, help="ModernBERT's default is its own, 0")
    parser.add_argument("--batch-size", type=int, help="default: 7 on a CPU, 112 on a GPU. Give the most that fit.")
    parser.add_argument("--grad-accum", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="give our trainer --compile")
    parser.add_argument("--peak-tflops", type=float, help="the device's data-sheet rate, for MFU (default: measured)")
    options = parser.parse_args()
    on_cpu = {"size": "mini", "precision": "fp32", "steps": 5, "warm_steps": 3, "batch_size": 7}
    on_gpu = {"size": "base", "precision": "bf16", "steps": 30, "warm_steps": 10, "batch_size": 112}
    parser.set_defaults(**on_cpu if options.device == "cpu" else on_gpu)
    if options.objective == "causal":  # Its records are full, and the stock trainer cannot learn them.
        if options.padded or ("stock" in options.peers and options.peers is not PEERS):
            parser.error("the causal objective has neither --padded nor the stock trainer")
        parser.set_defaults(peers=["expert", "transformers"])
    elif options.family == "modernbert":
        parser.set_defaults(peers=["expert", "transformers"], dropout=0.0)
    return parser.parse_args()


def write_tokenizer(folder, size):
    words = SPECIAL_TOKENS + [f"w{number}" for number in range(len(SPECIAL_TOKENS), size)]
    (folder / "vocab.txt").write_text("\n".join(words))
    return Tokenizer.load(str(folder))


def write_causal_data(folder, records):
    tokenizer = write_tokenizer(folder, CAUSAL_VOCABULARY)
    (folder / "shards").mkdir()
    writer = ShardWriter(folder / "shards" / "train")
    for ids in np.random.default_rng(0).integers(1, CAUSAL_VOCABULARY, (records, LONGEST)):
        writer.add(encode({"input_ids": ids.tolist()}))
    writer.finish(objective="causal", tokenizer_fingerprint=tokenizer.fingerprint)


def write_data(folder, records, shortest, longest=LONGEST):
    """A tokenizer, and a shard of random records that are padded as the stock producer pads them."""
    tokenizer = write_tokenizer(folder, VOCABULARY)
    masker, rng = Masker(tokenizer, MASK_RATE), np.random.default_rng(0)
    (folder / "shards").mkdir()
    writer = ShardWriter(folder / "shards" / "train")
    for length in rng.integers(shortest, longest + 1, records):
        text = rng.integers(len(SPECIAL_TOKENS), VOCABULARY, length - 2)
        record = masker([tokenizer.cls_id, *text, tokenizer.sep_id], None, rng)
        ids, labels = (np.pad(values, (0, longest - length)).tolist() for values in record[:2])
        writer.add(encode({"input_ids": ids, "masked_lm_labels": labels}))
    writer.finish(objective="mlm", tokenizer_fingerprint=tokenizer.fingerprint)


def flops_per_token(size, shortest, longest):
    """What the tuned path has to multiply for one real token, forward and backward."""
    layers, width = SIZES[size]
    lengths = np.arange(shortest, longest + 1)
    keys = (lengths**2).sum() / lengths.sum()  # that the average token attends to
    keys_and_values = 2 * width**2
    rest_of_layer = 10 * width**2 + 2 * keys * width  # The last layer does this for labelled tokens only.
    head = width**2 + width * VOCABULARY
    return 6 * (layers * keys_and_values + (layers - 1 + MASK_RATE) * rest_of_layer + MASK_RATE * head)


def modernbert_flops_per_token(size, length):
    """Every third layer sees the whole record, and the others 129 tokens."""
    layers, width = SIZES[size]
    keys = [length if number % 3 == 0 else min(length, 129) for number in range(layers)]
    shares = [1] * (layers - 1) + [MASK_RATE]
    after_projection = sum(
        share * (5.5 * width**2 + 2 * seen * width) for share, seen in zip(shares, keys, strict=True)
    )
    return 6 * (layers * 3 * width**2 + after_projection + MASK_RATE * (width**2 + width * VOCABULARY))


def causal_flops_per_token(size):
    layers, width = SIZES[size]
    return 6 * (layers * (12 * width**2 + LONGEST * width) + width * CAUSAL_VOCABULARY)  # It sees half the keys.


def take_turn(name, folder, seed, options):
    """One contestant's tokens a second, and its peak memory in bytes. The seed decides which records are timed."""
    shards, steps = folder / "shards", options.warm_steps + options.steps
    common = {key: getattr(options, key) for key in ("device", "precision", "batch_size", "grad_accum")}
    common["seed"] = seed
    if name == "ours":
        extra = ["--objective", options.objective, "--dropout", options.dropout, *["--compile"] * options.compile]
        model = {"model": FAMILIES[options.family].size_prefix + options.size, "max_length": options.length}
        run = run_ours(shards, folder / "ours", *extra, **model, tokenizer=folder, max_steps=steps, **common)
        shutil.rmtree(folder / "ours")
        if "warning" in run.log:
            print(run.log, file=sys.stderr)
        if peak := re.search(r"Peak GPU memory is ([\d.]+)", run.log):
            run.peak_bytes = float(peak[1]) * 2**30
    else:
        vocabulary = CAUSAL_VOCABULARY if options.objective == "causal" else VOCABULARY
        config = write_peer_config(
            folder / "peer.json",
            options.size,
            vocabulary,
            options.length,
            options.objective,
            options.dropout,
            options.family,
        )
        run = run_peer(name, config=config, shards=shards, steps=steps, **common)
        run.peak_bytes = run.steps[:3][-1].get("gpu_bytes", run.peak_bytes)  # when ours logs its own
    tokens, seconds = (sum(step[key] for step in run.steps[options.warm_steps :]) for key in ("tokens", "seconds"))
    return tokens / seconds, run.peak_bytes


def report(options, speeds, peaks, matmul, flops):
    records = f"lengths {SHORTEST}–{options.length}" if options.padded else f"full records of {options.length}"
    family = "gpt2" if options.objective == "causal" else options.family
    print(f"{family}, {options.size}, {options.precision}, {records}, ", end="")
    print(
        f"{options.batch_size} × {options.grad_accum}, dropout {options.dropout}{', --compile' * options.compile}, ",
        end="",
    )
    print(f"on {matmul['device']}. Median (range) of {options.rounds} turns.\n")
    ours = statistics.median(speeds["ours"])
    rows = [
        [name, spread(rates), f"{ours / statistics.median(rates):.2f}×", f"{statistics.median(peaks[name]) / 1e6:,.0f}"]
        for name, rates in speeds.items()
    ]
    print_table(["", "Tokens a second", "Ours is", "Peak memory, MB"], rows)
    limit = matmul["flops"] / flops
    print(
        f"\nThe limit is {limit:,.0f} tokens a second: {matmul['flops'] / 1e9:,.0f} GFLOP/s in large products, ", end=""
    )
    print(f"{flops / 1e6:,.1f} MFLOP a token. Ours reaches {ours / limit:.0%} of it.")
    if options.device != "cpu":
        peak = options.peak_tflops * 1e12 if options.peak_tflops else matmul["flops"]
        basis = "stated" if options.peak_tflops else "measured"
        print(f"MFU: {ours * flops / peak:.0%} of the {basis} {peak / 1e12:,.0f} TFLOP/s.")


def main():
    options = parse_arguments()
    shortest = SHORTEST if options.padded else options.length
    names = ["ours", *options.peers]
    speeds, peaks, matmuls = {name: [] for name in names}, {name: [] for name in names}, []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        records = (options.warm_steps + options.steps) * options.batch_size * options.grad_accum
        if options.objective == "causal":
            write_causal_data(folder, records)
            flops = causal_flops_per_token(options.size)
        else:
            write_data(folder, records, shortest, options.length)
            flops = flops_per_token(options.size, shortest, options.length)
            if options.family == "modernbert":
                flops = modernbert_flops_per_token(options.size, options.length)
        for seed in range(options.rounds):
            matmuls += run_python(Path(__file__).with_name("matmul_rate.py"), options.device, options.precision).steps
            for name in names:
                speed, peak = take_turn(name, folder, seed, options)
                speeds[name].append(speed)
                peaks[name].append(peak)
                print(f"{name}: {speed:,.0f} tokens a second, {peak / 1e6:,.0f} MB", file=sys.stderr)
    report(options, speeds, peaks, max(matmuls, key=lambda rate: rate["flops"]), flops)


if __name__ == "__main__":
    main()

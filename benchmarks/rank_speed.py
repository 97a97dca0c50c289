"""Two one-thread ranks beside one, and how many tokens a second rank 0 can hand out. Run it on an idle machine."""

import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

from data_speed import LENGTH, VOCABULARY, Bench

ROUNDS, STEPS = 3, 2


def speed_up(bench: Bench) -> None:
    """At the default step of 7 × 16 records. The first step is left out."""
    os.environ["OMP_NUM_THREADS"] = "1"
    rates: dict[int, list[float]] = {1: [], 2: []}
    for number in range(ROUNDS):
        for ranks, measured in rates.items():
            bench.fill(name := f"{ranks}-{number}", 1, 112 * (STEPS + 1))
            flags = ["--model=mini", "--device=cpu", f"--gpus={ranks}", f"--max-steps={STEPS + 1}"]
            with bench.trainer(name, *flags) as trainer:
                trainer.wait()
            steps = bench.metrics(name)[1:]
            measured.append(sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps))
    for ranks, measured in rates.items():
        spread = f"{min(measured):,.0f} to {max(measured):,.0f}"
        print(f"{ranks} × one thread: {statistics.median(measured):,.0f} tokens/s ({spread})")
    print(f"Two ranks are {statistics.median(rates[2]) / statistics.median(rates[1]):.2f}× one")


def hand_out(rank: int, folder: Path, fingerprint: str) -> None:
    """Rank 0 claims, checks, reads and sends as in training, and keeps no slice. Rank 1 takes them all, and is idle."""
    import torch.distributed as dist

    from mlm_pretrain.config.train import OptimizingSettings, SpoolSettings
    from mlm_pretrain.dataset import StepStream
    from mlm_pretrain.ranks.learners import slices
    from mlm_pretrain.ranks.mail import Mail
    from mlm_pretrain.run.progress import Progress
    from mlm_pretrain.spool.claims import Claims
    from mlm_pretrain.spool.supply import Supply
    from mlm_pretrain.stream.backlog import Backlog
    from mlm_pretrain.stream.rehearsal import Rehearsal
    from mlm_pretrain.text.masking import Masker
    from mlm_pretrain.text.records import Expected
    from mlm_pretrain.text.tokenizer import Tokenizer

    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    mail = Mail(timedelta(minutes=1), threading.Event(), lambda: False)
    if rank:
        while mail.receive() != "end":
            pass
        return
    settings, size = SpoolSettings(spool=folder / "feed/spool", exit_when_idle=0), OptimizingSettings().step_size
    claims = Claims(settings.spool, "bench")
    supply = Supply(claims, Expected(VOCABULARY, LENGTH, 0, fingerprint), settings, 1, size, 0)
    masker = Masker(Tokenizer.load(str(folder)))
    parts = Backlog(supply, Progress(), 1, 0), Rehearsal(None, None, 0, masker, lambda _: size, 0)
    stream = StepStream(*parts, masker, lambda records, at: mail.send(slices(records, at, 1)), settings, 0, 0)
    with claims.owned(), supply.running():
        began = time.perf_counter()
        tokens = sum(step.counts["tokens"] for step in stream.steps(lambda: False, lambda: None))
        print(f"Rank 0 hands out {tokens / (time.perf_counter() - began) / 1e6:.1f} million tokens/s")
    mail.send(["end"])


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        shared = Bench(Path(scratch))
        speed_up(shared)
        shared.fill("feed", 5, 10_000)
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.starmap(hand_out, [(rank, shared.folder, shared.fingerprint) for rank in (0, 1)], chunksize=1)

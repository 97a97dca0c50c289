"""Two ranks beside one, the tokens that rank 0 can hand out, and what that costs its steps. Use an idle machine."""

import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from data_speed import LENGTH, VOCABULARY, Bench

ROUNDS, STEPS = 3, 2
LAUNCHES, DEVICE_SECONDS, STAND_IN_STEPS = 700, 0.1, 120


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
    parts = Backlog(supply, Progress(), 1, 0), Rehearsal(None, None, 0, lambda _: size, 0)
    stream = StepStream(*parts, masker, lambda records, at: mail.post(slices(records, at, 1)).wait(), settings, 0, 0)
    with claims.owned(), supply.running():
        began, spent = time.perf_counter(), time.process_time()
        tokens = sum(step.counts["tokens"] for step in stream.steps(lambda: False, lambda: None))
        print(f"Rank 0 hands out {tokens / (time.perf_counter() - began) / 1e6:.1f} million tokens/s")
        print(f"A million cost its own process {(time.process_time() - spent) / tokens * 1e6:.2f} CPU-seconds")
    mail.send_to_all("end")


def handing_out(bench: Bench) -> None:
    bench.fill("feed", 5, 10_000)
    on_two_ranks(hand_out, bench.folder, bench.fingerprint)


def stand_in(rank: int, folder: Path, port: int, continual: bool) -> None:
    """The real trainer, but each step is as on a GPU: tiny operations, which give up the GIL, and then a wait."""
    import torch

    from mlm_pretrain import TrainConfig, train
    from mlm_pretrain.ranks.learners import Leader
    from mlm_pretrain.training.step import Learner, Outcome, Prepared

    os.environ.update(WORLD_SIZE="2", RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    layer, row, lead, seconds = torch.nn.Linear(8, 8), torch.ones(1, 8), Leader.step, []

    def step(learner: Learner | None, prepared: Prepared | None, *_: object) -> Outcome:
        for _ in range(0 if rank else LAUNCHES):  # Rank 1 would have a core of its own.
            layer(row)
        time.sleep(DEVICE_SECONDS)
        return Outcome(1.0, 1.0, True, [0.0] * prepared.records if prepared else [])

    def timed(take: Callable[..., Outcome], *arguments: object) -> Outcome:
        began = time.perf_counter()
        outcome = take(*arguments)
        seconds.append(time.perf_counter() - began - DEVICE_SECONDS)
        return outcome

    for _ in range(30):
        timed(step, None, None, 0)
    Learner.step, Leader.step = step, lambda *arguments: timed(lead, *arguments)
    paths = {"spool": folder / "spool", "out": folder / "run", "tokenizer": str(folder.parent)}
    steps = {"batch_size": 112, "grad_accum": 2, "max_steps": STAND_IN_STEPS, "continual": continual}
    train(TrainConfig(model="tiny", device="cpu", precision="fp32", screen=False, **paths, **steps))
    if not rank:
        alone, beside = (1000 * statistics.mean(part) for part in (seconds[10:30], seconds[50:]))
        print(f"{folder.name}: launching a step takes {beside:.1f} ms beside the data work, and {alone:.1f} ms alone")


def interference(bench: Bench) -> None:
    """Each rank takes 112 records in a tenth of a second, as an H100 might. The first 20 steps are left out."""
    for name in ("plain", "continual"):
        bench.fill(name, 8, 5_000)
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        on_two_ranks(stand_in, bench.folder / name, port, name == "continual")
        waited = 1000 * statistics.mean(step["wait_seconds"] for step in bench.metrics(name)[20:])
        print(f"{name}: a step waits {waited:.1f} ms for its data")


def on_two_ranks(function: Callable[..., None], *arguments: object) -> None:
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(function, [(rank, *arguments) for rank in (0, 1)], chunksize=1)
        pool.close()
        pool.join()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    parts = {function.__name__: function for function in (speed_up, handing_out, interference)}
    with tempfile.TemporaryDirectory() as scratch:
        shared = Bench(Path(scratch))
        for chosen in sys.argv[1:] or parts:
            parts[chosen](shared)

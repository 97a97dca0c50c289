"""`--gpus`: run torchrun for the user, and make it behave like one process.

torchrun dies of SIGHUP even under nohup, exits 1 whatever its workers did, and kills those that are slow to stop. So it
gets a session of its own and no signals, and we deal with the workers through a folder instead.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mlm_pretrain.common import CRASHED, UserError, locks, log
from mlm_pretrain.config.train import DeviceSettings

_FOLDER = "MLM_PRETRAIN_LAUNCHER"
_ALIVE, _STOP, _STATUS = "alive", "stop", "status"


def is_worker() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def leads_users_job() -> bool:
    """Whether this worker is rank 0 of a torchrun that `launch` did not start."""
    return os.environ["RANK"] == "0" and _FOLDER not in os.environ


@contextmanager
def refusing_once() -> Iterator[None]:
    """All workers of a node find the same bad flag. The first reports it, and torchrun then ends the waiting rest."""
    try:
        yield
    except UserError:
        if is_worker() and os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(30)
        raise


def count_ranks(settings: DeviceSettings) -> int:
    if settings.gpus == 1:
        return 1
    import torch

    from mlm_pretrain.hardware.device import choose_device

    if settings.device == "cpu" or not torch.cuda.is_available():  # This much takes none of a GPU's memory.
        choose_device(settings.device)
        if settings.gpus != "all" and settings.device == "auto":
            log.warning("there is no GPU here, so --gpus %s starts that many processes on the CPU", settings.gpus)
        return 1 if settings.gpus == "all" else settings.gpus
    found = torch.cuda.device_count()
    if settings.gpus != "all" and settings.gpus > found:
        raise UserError(f"--gpus is {settings.gpus}, but torch finds {found}. Lower it, or check CUDA_VISIBLE_DEVICES.")
    return found if settings.gpus == "all" else settings.gpus


def launch(flags: Sequence[str], ranks: int, stop: threading.Event) -> int:
    """Run `train` with `flags` on `ranks` processes of this machine, and return the job's exit status."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *torchrun, "-m", "mlm_pretrain", "train", *flags]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // ranks)), "PYTHONSAFEPATH": "1"}
    defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as name, locks.hold((folder := Path(name)) / _ALIVE, f"{name} is in use."):
        environment = {**defaults, **os.environ, _FOLDER: name}
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True) as job:
            while job.poll() is None:
                if stop.is_set():
                    (folder / _STOP).touch()
                with suppress(subprocess.TimeoutExpired):
                    job.wait(0.2)
        return max((int(path.suffix[1:]) for path in folder.glob(f"{_STATUS}.*")), default=CRASHED)


class Launcher:
    """What a worker knows of whoever started it: torchrun, and above that perhaps `launch`."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._parent = os.getppid()
        self._folder = Path(os.environ[_FOLDER]) if _FOLDER in os.environ else None

    def is_gone(self) -> bool:
        """Workers have sessions of their own, so nothing else ends them. It also picks up a request to stop."""
        if self._folder and (self._folder / _STOP).exists():
            self._stop.set()
        return os.getppid() != self._parent or bool(self._folder and not locks.is_held(self._folder / _ALIVE))

    def report(self, status: int) -> int:
        """Return the status to exit with: 0 if `launch` has been told, to spare the user torchrun's traceback."""
        if not self._folder:
            return status
        (self._folder / f"{_STATUS}.{status}").touch()
        return 0

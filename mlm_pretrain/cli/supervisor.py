"""What `run.sh` runs in place of `mlm-pretrain train`: the same, restarted when it crashes."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from mlm_pretrain.common import CRASHED, REFUSED, log
from mlm_pretrain.common.program import run_program
from mlm_pretrain.common.signals import stop_signals
from mlm_pretrain.config.parsing import parse
from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.monitoring import heartbeat
from mlm_pretrain.monitoring.notify import Notifier
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.settings import Settings

DELAYS = (1.0, 2.0, 4.0, 8.0, 16.0)  # Seconds before each restart since the last new checkpoint. Then it gives up.

_TOLD_TO_EXIT = {128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)}  # by a second signal


def supervise(
    command: Sequence[str],
    run: RunFolder,
    delays: Sequence[float] = DELAYS,
    notify: str | None = None,
    on_restart: Sequence[str] = (),
) -> int:
    """Run `command` until it ends on purpose, passing signals on. Return its exit status.

    A restart has the words `on_restart` too. An input may be a pipe that the shell has opened, so it inherits those.
    """
    child: subprocess.Popen[bytes] | None = None
    signalled = False

    def pass_on(number: int, _: object) -> None:
        nonlocal signalled
        signalled = True
        if child:
            child.send_signal(number)

    def stopping() -> bool:
        return signalled or run.stop_requested()

    for number in stop_signals():
        signal.signal(number, pass_on)
    crashes = 0
    with closing(Notifier(notify, run)) as notifier, run.locked("supervisor"):
        while not stopping():
            before = run.latest.resolve()
            child = subprocess.Popen([*command, *on_restart] if crashes else command, close_fds=False)
            if signalled:  # while the trainer was being started
                child.terminate()
            status = _watch(child, run, notifier)
            if signalled and -status in stop_signals():  # The trainer had no signal handlers yet.
                return 0
            if status in (0, REFUSED, *_TOLD_TO_EXIT) or stopping():
                return status if status >= 0 else 128 - status
            crashes = 1 if run.latest.resolve() != before else crashes + 1
            how = f"was killed by signal {-status}" if status < 0 else f"crashed with status {status}"
            next_move = "It will be restarted." if (restarting := crashes <= len(delays)) else "Giving up."
            notifier.send("crashed", f"The trainer {how}. {next_move}", restarting=restarting)
            if not restarting:
                log.error("the trainer %s. That is %d times with no new checkpoint, so giving up.", how, crashes)
                return CRASHED
            log.warning("the trainer %s. Restarting it in %g s.", how, delays[crashes - 1])
            deadline = time.monotonic() + delays[crashes - 1]
            while time.monotonic() < deadline and not stopping():
                time.sleep(0.05)
    return 0


def _watch(child: subprocess.Popen[bytes], run: RunFolder, notifier: Notifier) -> int:
    """Wait for the trainer's exit status. A trainer that is frozen cannot say so itself."""
    was_stalled = False
    while True:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(2)
        with suppress(OSError):
            if (stalled := heartbeat.is_stalled(run)) and not was_stalled:
                log.warning("stalled. %s", heartbeat.STALLED)
                notifier.send("stalled", heartbeat.STALLED)
            was_stalled = stalled


def _main(arguments: Sequence[str]) -> int:
    config = parse(TrainConfig, arguments, "mlm-pretrain train", "train")
    command = [sys.executable, "-P", "-m", "mlm_pretrain", "train", *arguments]
    Settings(run := RunFolder(config.out)).complete(config)  # A refusal, before the run folder is made.
    return supervise(command, run, notify=config.notify, on_restart=["--no-again"])


if __name__ == "__main__":
    sys.exit(run_program(lambda: _main(sys.argv[1:])))

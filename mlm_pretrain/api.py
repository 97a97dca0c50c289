"""Training from Python."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlm_pretrain.common import UserError, log, program
from mlm_pretrain.common.signals import stop_requests
from mlm_pretrain.config.parsing import as_flags
from mlm_pretrain.config.train import DeviceSettings, TrainConfig, names_a_descriptor
from mlm_pretrain.distributed import launcher
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.settings import Settings

if TYPE_CHECKING:
    from bert4torch.callbacks import Callback


def train(config: TrainConfig, callbacks: Sequence["Callback"] = ()) -> Path:
    """Do what `mlm-pretrain train` does, and return the path of the newest checkpoint.

    It raises UserError where the command would exit 2. With several ranks, which report their own errors, a failure
    raises SystemExit with the command's status.
    """
    if not log.hasHandlers():
        program.set_up_log()
    run = RunFolder(config.out)
    with launcher.refusing_once():
        complete = Settings(run).complete(config)
    # The signal handlers and the lock come before the seconds that torch takes to import, in which `stop`, `status`
    # and `report` must already find the run.
    with stop_requests() as stop, _starting(run):
        if not launcher.is_worker() and (ranks := launcher.count_ranks(complete.only(DeviceSettings))) > 1:
            if callbacks:
                raise UserError("callbacks cannot be sent to the processes of gpus=. Start your script with torchrun.")
            if any(map(names_a_descriptor, complete.inputs)):
                raise UserError(
                    "a pipe cannot reach the processes of --gpus. Save its text, or give it to mlm-produce."
                )
            status = launcher.launch(as_flags(config.given), ranks, stop)
        else:
            with program.importing_torch():
                from mlm_pretrain.service import run_trainer

            status = run_trainer(complete, callbacks, stop)
    if status:
        raise SystemExit(status)
    return run.latest


@contextmanager
def _starting(run: RunFolder) -> Iterator[None]:
    with ExitStack() as stack:
        if not launcher.is_worker():
            stack.enter_context(run.locked("starter"))
        elif launcher.leads_users_job():
            with suppress(UserError, OSError):  # The error comes again once the ranks have met, and can all exit.
                stack.enter_context(run.locked("starter"))
        yield

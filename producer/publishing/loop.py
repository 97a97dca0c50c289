"""The producer's main loop. Text that was read is published or saved within seconds, and at a stop."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.formats.problems import Stopped
from producer.publishing.publisher import Publisher
from producer.records.mixing import Feed, mixed
from producer.sources.inputs import Source, label

RETRY_SECONDS = 10.0


def run(
    feeds: Sequence[Feed], looks: Iterable[bool], look: Callable[[], None], publisher: Publisher, patience: float
) -> None:
    """`look` gives each feed the text at hand. `looks` says when to look, and whether the inputs are quiet then."""
    publisher.resume(feeds)
    try:
        for is_quiet in looks:
            look()
            publisher.add(mixed(feeds, publisher.watch, final=is_quiet))
            if is_quiet:
                publisher.flush(delivered=True)
            else:
                publisher.settle(patience)
    except Stopped:
        if publisher.is_live:
            _wind_up(feeds, look, publisher)
        elif publisher.has_unsaved:
            publisher.save()
        raise


def _wind_up(feeds: Sequence[Feed], look: Callable[[], None], publisher: Publisher) -> None:
    """At a stop, make records of live text, which may be gone by the next start. Publish them if the spool has room."""
    with suppress(Stopped):  # The readers' time after the stop has run out.
        for feed in feeds:
            feed.take_up_first_pass()
        look()
        for feed in feeds:
            feed.take_up_first_pass()
    for feed in feeds:
        feed.take_up_read()
    with suppress(Stopped):
        if len(feeds) == 1:  # A mixture's records must wait for those of the other sources.
            publisher.add(feeds[0].rest(), until_stop=False)
        publisher.flush(delivered=True)
        return
    publisher.save()


def retry_on_full_disk(
    attempt: Callable[[], None], publisher: Publisher, sources: Sequence[Source], stop: threading.Event
) -> None:
    """Each attempt goes on from the committed state. Whatever ends one early, the work since the last save is lost."""
    pipes = [label(pipe) for source in sources for pipe in source.pipes]
    while True:
        try:
            with ExitStack() as stack:
                publisher.recover()  # The disk may have been too full even to recover from the last attempt.
                stack.callback(publisher.recover)
                stack.callback(publisher.close)
                return attempt()
        except Stopped:
            if pipes:
                log.info("stopped. The same command publishes what is left, and takes all of %s as new.", pipes[0])
            else:
                log.info("stopped. The same command resumes.")
            raise
        except Exception as error:
            if not files.is_disk_full(error):
                raise
            if pipes:
                raise UserError(f"the disk is full, and {pipes[0]} cannot be read again. Make room.") from None
            message = "paused: the disk is full (%s). Trying again in %g seconds."
            log.warning(message, error, RETRY_SECONDS, extra={"obstacle": "disk"})
        if stop.wait(RETRY_SECONDS):
            raise Stopped

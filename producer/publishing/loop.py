"""Take the text as it comes, and leave none that was read in memory alone: not for long, and not at a stop."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from mlm_pretrain.formats.problems import Stopped
from producer.publishing.publisher import Publisher
from producer.records.mixing import Feed, mixed


def run(
    feeds: Sequence[Feed], looks: Iterable[bool], look: Callable[[], None], publisher: Publisher, patience: float
) -> None:
    """`look` has each feed follow the text that is at hand. `looks` says when, and whether no more is about to come."""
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
    """Make records of what may be gone by the next start, and publish them if the spool has room."""
    with suppress(Stopped):  # The time for it has run out.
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

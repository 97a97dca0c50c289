import errno
import threading

import pytest

from mlm_pretrain.spool import watch
from mlm_pretrain.spool.watch import disable_move_delay


def test_watchdog_still_has_the_delay_that_we_turn_off():
    """If not, the workaround is either no longer needed or no longer works."""
    assert disable_move_delay()


@pytest.mark.parametrize("method", ["schedule", "start"])
def test_at_the_limit_of_watches_the_caller_goes_on_polling(tmp_path, monkeypatch, method):
    def refuse(*_, **__):
        raise OSError(errno.EMFILE, "inotify instance limit reached")

    monkeypatch.setattr(watch.Observer, method, refuse)
    with watch.watching(tmp_path, changed := threading.Event()):
        (tmp_path / "a").touch()
    assert not changed.is_set()

"""The errors that are meant for people. Any other exception is a crash."""

CRASHED, REFUSED, INTERRUPTED = 1, 2, 130  # exit statuses


class UserError(Exception):
    """The user must change something. The message names the object, the mismatch and the remedy."""


class BadShard(Exception):
    """A shard cannot be trained. The message is the reason that goes into quarantine with it."""


def cause_of(error: Exception) -> str:
    """As much of a library's error as fits into a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_format(found: object, supported: int, what: object) -> None:
    """Refuse stored data that a later release wrote."""
    if not isinstance(found, int) or found > supported:
        raise UserError(
            f"{what} has format version {found!r}, but this release reads up to {supported}. Upgrade mlm-pretrain."
        )

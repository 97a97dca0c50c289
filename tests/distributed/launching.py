"""Start the ranks of a `Job`."""

import socket

from tests import faults

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(job, size, *before, only=None, **changes):
    """Ranks as torchrun would start them, but forked, which is many times quicker."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **LOOPBACK}
    return [
        job.start(
            faults.with_environment(shared | {"RANK": rank, "LOCAL_RANK": rank}),
            *(before if only in (None, rank) else ()),
            **changes,
        )
        for rank in range(size)
    ]


def train_ranks(job, size, *before, status=0, **changes):
    return [rank.finish(status) for rank in start_ranks(job, size, *before, **{"exit_when_idle": 0} | changes)]

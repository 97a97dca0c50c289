"""The spool's own parts, driven through publishing, claiming, checkpoints and crashes in any order."""

import shutil
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mlm_pretrain.common import files
from mlm_pretrain.operations import resume
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.progress import ShardSlice
from mlm_pretrain.spool.arrivals import Arrivals
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.spool.writer import publish
from tests.shards import record, serial_of, write_shard
from tests.support import read_lines

RUNS = st.integers(0, 1)
FUSES = st.none() | st.integers(0, 8)  # file operations until a crash


class Crash(BaseException):
    pass


class Run:
    """A trainer whose weights are the list of the records that it has seen."""

    def __init__(self, folder, spool):
        self.folder, self.spool = RunFolder(folder), spool
        self.resume()

    def resume(self):
        self.history = History(self.folder)
        self.claims = Claims(self.spool, self.folder.path.name, self.history.record_quarantined)
        self.claims.repair()
        checkpoint = Checkpoints(self.folder).recover()
        self.progress = resume.return_to(self.folder, checkpoint, self.history, self.claims)
        self.weights = list((checkpoint.folder / "weights").read_bytes()) if checkpoint else []

    def ahead(self):
        return [number for number in self.claims.numbers() if not self.progress.has_retired(number)]

    def claim(self, name):
        number = max([resume.next_claim_number(self.progress, self.history), *(n + 1 for n in self.ahead())])
        return self.claims.take(name, number) and number

    def step(self):
        number = self.ahead()[0]
        shard, offset = Shard(self.claims.stem(number)), self.progress.offset(number)
        self.weights.append(serial_of(shard[offset].ids))
        shard.close()
        shard_slice = ShardSlice(
            number, shard.stem.name, None, f"#{self.weights[-1]}#", 1, 1, 1, offset + 1 == len(shard)
        )
        metrics = {"step": self.progress.step + 1}
        self.progress = self.history.record_step(self.progress, [shard_slice], metrics, [1.0])

    def checkpoint(self):
        Checkpoints(self.folder).add(self.progress, lambda to: (to / "weights").write_bytes(bytes(self.weights)))
        self.claims.discard(self.progress.has_retired)
        Checkpoints(self.folder).prune(1, 1000)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.spool = self.root / "spool"
        self.spool.mkdir()
        self.no_fsync = mock.patch("os.fsync")
        self.no_fsync.start()
        self.runs = [Run(self.root / name, self.spool) for name in "ab"]
        self.published = 0

    def ready(self):
        arrivals = Arrivals(self.spool)
        arrivals.scan()
        return arrivals.ready()

    @contextmanager
    def crashing(self, run, fuse):
        """Crash after `fuse` renames and removals, and resume."""
        left = iter(range(10**6 if fuse is None else fuse))

        def fused(operation):
            def call(*arguments):
                if next(left, None) is None:
                    raise Crash
                operation(*arguments)

            return call

        try:
            with mock.patch.multiple(files, rename=fused(files.rename), remove=fused(files.remove)):
                yield
        except Crash:
            run.resume()

    @rule(name=st.sampled_from(["a", "a.b", "c"]), size=st.integers(1, 3))
    def publish(self, name, size):
        if name not in self.ready():
            records = [record(self.published + offset) for offset in range(size)]
            publish(write_shard(self.root / "staged" / name, records), self.spool / name)
            self.published += size

    @precondition(ready)
    @rule(run=RUNS, fuse=FUSES, choice=st.integers(0, 5), then=st.sampled_from(["keep", "keep", "return", "reject"]))
    def claim(self, run, fuse, choice, then):
        run, rival, name = self.runs[run], self.runs[1 - run], self.ready()[choice % len(self.ready())]
        with self.crashing(run, fuse):
            number = run.claim(name)
            if then == "return":
                run.claims.give_back(number)
            elif then == "reject":
                run.claims.quarantine(number, "for the test")
        if then == "keep" and fuse is None:
            assert not rival.claim(name)

    @rule(run=RUNS, steps=st.integers(1, 3))
    def train(self, run, steps):
        for _ in range(steps):
            if self.runs[run].ahead():
                self.runs[run].step()

    @rule(run=RUNS, fuse=FUSES)
    def checkpoint(self, run, fuse):
        with self.crashing(self.runs[run], fuse):
            self.runs[run].checkpoint()

    @rule(run=RUNS, fuse=FUSES)
    def crash(self, run, fuse):
        with self.crashing(self.runs[run], fuse):
            self.runs[run].resume()

    @invariant()
    def every_record_is_in_exactly_one_place(self):
        def serials(stem, start=0):
            shard = Shard(stem)
            found = [serial_of(shard[index].ids) for index in range(start, len(shard))]
            shard.close()
            return found

        aside = [path.with_suffix("") for path in self.spool.glob("quarantine/*.json")]
        places = [serial for stem in [*aside, *map(self.spool.joinpath, self.ready())] for serial in serials(stem)]
        outcomes = Counter()
        for run in self.runs:
            places += run.weights
            for number in run.ahead():
                places += serials(run.claims.stem(number), run.progress.offset(number))
            ledger = read_lines(run.folder.ledger)
            outcomes.update(line["outcome"] for line in ledger)
            assert [line["step"] for line in read_lines(run.folder.metrics)] == list(range(1, len(run.weights) + 1))
            assert sum(line["samples"] for line in ledger if line["outcome"] == "trained") + sum(
                map(run.progress.offset, run.ahead())
            ) == len(run.weights)
        assert sorted(places) == list(range(self.published))
        assert outcomes["quarantined"] == len(aside)

    def teardown(self):
        self.no_fsync.stop()
        shutil.rmtree(self.root)


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=30, stateful_step_count=40)

"""The producer, from top to bottom."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlm_pretrain.common import files
from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cleaning.held_out import HeldOutFile
from producer.publishing import resuming as identity
from producer.publishing.accounts import Accounts
from producer.publishing.pacing import Pacer, is_disk_full
from producer.publishing.shards import Publisher, recover
from producer.publishing.state import State
from producer.reading.problems import Stopped
from producer.reading.sources import Source, label, sources_of
from producer.reading.watching import InputWatcher
from producer.records.batching import Reader
from producer.records.causal import Concatenator, Cutter
from producer.records.masked import Recorder, Work
from producer.records.mixing import Feed, mixed
from producer.records.segmenting import read_dictionary
from producer.records.vocabulary import objective_for, tokenizer_for
from producer.records.workers import Workers, working

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0


def produce(config: ProduceConfig, stop: threading.Event, step_size: int) -> dict[str, Any]:
    """Produce until the passes are done or `stop` is set, and return the summary."""
    sources = sources_of(config)
    dictionary = read_dictionary(config.user_dictionary)
    try:
        files.make_folder(config.spool)
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"{config.spool} is not a folder. Give --spool a folder, or a path to make one at.") from None
    with closing(Accounts(config, sources, step_size)) as accounts, suppress(Stopped):
        if config.passes != 1 or config.train_tokenizer or len(sources) > 1:
            for source in sources:
                source.copy_pipes(config.spool, stop)
        tokenizer = tokenizer_for(config, sources, stop)
        config = replace(config, objective=objective_for(config, tokenizer).name)
        work: Work = (
            Concatenator(tokenizer) if config.objective == "causal" else Recorder(tokenizer, dictionary, config)
        )
        name = identity.name_of(config, sources, tokenizer)
        only_pipes = not config.name and all(source.only_pipes for source in sources)
        with (
            working(work, config.workers or _default_workers()) as workers,
            identity.own_folder(config.spool, name, only_pipes) as folder,
            closing(State(folder / "state.sqlite")) as state,
        ):
            _Producer(config, sources, tokenizer, workers, folder, state, accounts, stop).run()
    return accounts.summary()


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(4, cores // 2))


@dataclass
class _Producer:
    config: ProduceConfig
    sources: Sequence[Source]
    tokenizer: Tokenizer
    workers: Workers
    folder: Path
    state: State
    accounts: Accounts
    stop: threading.Event

    def run(self) -> None:
        config, state = self.config, self.state
        pipes = [label(pipe) for source in self.sources for pipe in source.pipes]
        self._prepare()
        resumed = any(state.get(f"source {source.name}", {}).get("batches") for source in self.sources)
        if resumed and not pipes:
            log.info("going on from the last run on these inputs, with only what is new. --again starts over.")
        elif not pipes and not config.again and len(os.listdir(self.folder.parent)) > 1:
            log.info("starting from the beginning: this spool's other producers had other inputs or settings")
        if config.passes == "forever":
            fresh = "fresh masks and a fresh order" if config.objective == "mlm" else "the files in a fresh order"
            log.info("passing over the inputs for ever, with %s each time", fresh)
        while True:
            try:
                self._attempt()
                break
            except Stopped:
                if pipes:
                    log.warning("stopped. What came from %s and is in no shard yet may be lost.", pipes[0])
                else:
                    log.info("stopped. The same command resumes.")
                raise
            except Exception as error:
                if not is_disk_full(error):
                    raise
                if pipes:
                    raise UserError(f"the disk is full, and {pipes[0]} cannot be read again. Make room.") from None
                log.warning("paused: the disk is full (%s). Trying again in %g seconds.", error, RETRY_SECONDS)
            finally:
                self.accounts.rollback()
                recover(self.folder, config.spool, state)
            if self.stop.wait(RETRY_SECONDS):
                raise Stopped
        if not any(position.has_text for position in self.accounts.positions.values()):
            raise self.accounts.rejections.no_text()
        if resumed and not self.accounts.totals["records"]:
            log.info("nothing is new")

    def _prepare(self) -> None:
        recover(self.folder, self.config.spool, self.state)
        self.accounts.rejections.overflow = self.folder / "rejected.txt"
        if self.config.again:
            self.state.forget_everything()
            files.remove(self.accounts.rejections.overflow)
        settings = identity.record_settings(self.config, self.tokenizer)
        identity.require_same_settings(self.state, settings, self.folder.name)
        self.state.commit()

    def _attempt(self) -> None:
        """Go on from the committed state. Whatever ends this early, the work since the last shard is done again."""
        config = self.config
        watcher = InputWatcher(self.sources, config, self.stop) if config.watch else None
        feeds = self._feeds(watcher.finished if watcher else lambda _: True)

        def save() -> None:
            # With no text found, the next run must read everything again, to say again what is wrong.
            if not config.watch and not any(feed.position.has_text for feed in feeds):
                self.state.rollback()
                return
            for feed in feeds:
                feed.save()

        origin = ", ".join(source.name or " ".join(map(label, source.inputs)) for source in self.sources)
        manifest = {"objective": str(config.objective), "tokenizer_fingerprint": self.tokenizer.fingerprint}
        manifest["source"] = origin[:120]
        pacer = Pacer(config, self.stop)
        with closing(Publisher(self.folder, config, self.state, pacer, self.accounts, save, manifest)) as publisher:
            for quiet in watcher.looks() if watcher else [True]:
                for feed in feeds:
                    feed.rewind()
                for feed, record in mixed(feeds, config, final=quiet):
                    publisher.add(record.data, feed.take)
                    if self.stop.is_set():
                        raise Stopped
                if quiet:
                    publisher.flush()

    def _feeds(self, finished: Callable[[Path], bool]) -> list[Feed]:
        config, state, accounts = self.config, self.state, self.accounts
        held_out = HeldOutFile(config.held_out_file, state) if config.held_out_file else None
        readers = [Reader(source, config, state, accounts.rejections, finished, self.stop) for source in self.sources]
        cutter = Cutter(self.tokenizer, config.max_length)
        feeds = [Feed(reader, config, state, self.workers, cutter, held_out, accounts) for reader in readers]
        # A source that joins a mixture starts level with the others, instead of catching up with them.
        level = min((feed.position.clock for feed in feeds if feed.position.batches), default=0.0)
        for feed in feeds:
            feed.position.clock = feed.position.clock if feed.position.batches else level
        accounts.positions = {feed.source.name: feed.position for feed in feeds}
        return feeds

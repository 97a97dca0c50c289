"""The producer, from top to bottom: `_run` joins the stages, and `produce` gets ready what they need."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.config.produce import (
    ProduceConfig,
    PublishingSettings,
    ReadingSettings,
    RecordSettings,
    TokenizerSettings,
)
from producer.cleaning.copies import Seen, drop_copies, take_part
from producer.cleaning.held_out import HeldOutFile
from producer.publishing import resuming
from producer.publishing.accounts import Accounts
from producer.publishing.held_out_sets import HeldOutSets, Stage
from producer.publishing.shards import Publisher
from producer.reading.problems import Stopped
from producer.reading.reader import Reader
from producer.reading.sections import Section
from producer.reading.sources import sources_of
from producer.reading.watching import InputWatcher
from producer.records.batching import Batch, Record, batched
from producer.records.causal import CausalRecords, Cutter
from producer.records.masked import MaskedRecords
from producer.records.mixing import Feed, mixed
from producer.records.segmenting import Segmenter
from producer.records.vocabulary import sample, tokenizer_and_objective
from producer.records.workers import Work, Workers, working


def _run(config: ProduceConfig, workers: Workers, cutter: Cutter, publisher: Publisher) -> None:
    """Go on from the committed state, to the end of the passes."""
    state, accounts, stop = publisher.state, publisher.accounts, publisher.stop
    enough = min(config.shard_records, 100) * config.max_length
    watcher = InputWatcher(accounts.sources, config.quiet_seconds, enough, stop) if config.watch else None
    finished = watcher.finished if watcher else lambda _: True
    held_out = HeldOutFile(config.held_out_file, config.held_out, state) if config.held_out_file else None

    def batches(feed: Feed, set_aside: Stage) -> Iterator[Batch]:
        for number in feed.pass_numbers():
            text = feed.reader.read(number)
            text = take_part(text, *config.part_of)
            if held_out:
                text = held_out.hold_out(text)
            text = set_aside(text, feed.source)
            if config.deduplicate:
                text = drop_copies(text, Seen(state, feed.source.key, number))
            yield from batched(text, feed.reader.bookmark)

    feeds = []
    accounts.positions = state.positions(accounts.sources)
    for source, position in accounts.positions.items():
        seed = [config.seed, source.seed, *config.part_of]
        reader = Reader(source, seed, state, accounts.rejections, finished, stop, publisher.held_out.old_until)
        feeds.append(Feed(reader, position, config.passes, cutter, accounts.add_batch, state.forget_pass))

    for quiet in watcher.looks() if watcher else [True]:
        set_aside = publisher.held_out.stage()
        for feed in feeds:
            feed.follow(workers.started(batches(feed, set_aside), feed.reader.seed, feed.position.batches))
        publisher.add(mixed(feeds, config.watch, final=quiet))
        if quiet:
            publisher.flush(delivered=True)


def _all_records(work: Work, cutter: Cutter, sections: Sequence[Section]) -> list[Record]:
    result = work(sections, [0])
    full, tail = cutter.cut(list(result.uncut))
    return [*result.records, *full, *([cutter.record(tail)] if tail else [])]


def produce(config: ProduceConfig, stop: threading.Event, step_size: int) -> dict[str, Any]:
    """Produce until the passes are done or `stop` is set, and return the summary."""
    own = [config.spool, config.held_out_file, config.user_dictionary, config.train_tokenizer and config.tokenizer]
    sources = sources_of(config.only(ReadingSettings), own, config.watch)
    segmenter = Segmenter(config.user_dictionary)
    try:
        files.make_folder(config.spool)
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"{config.spool} is not a folder. Give --spool a folder, or a path to make one at.") from None
    with closing(Accounts(sources, config.passes, bool(config.lowercase), step_size)) as accounts, suppress(Stopped):
        if config.passes != 1 or config.train_tokenizer or len(sources) > 1:
            for source in sources:
                source.copy_pipes(config.spool, stop)
        texts = sample(sources, config.seed, config.held_out, stop)
        tokenizer, objective = tokenizer_and_objective(config.only(TokenizerSettings), texts, config.max_length)
        tokenizer, name, fixed = resuming.identify(config, sources, tokenizer, objective.name)
        cutter, records = Cutter(tokenizer, config.max_length), config.only(RecordSettings)
        work, unmasked = (
            CausalRecords(tokenizer) if objective.name == "causal" else MaskedRecords(tokenizer, segmenter, settings)
            for settings in (records, replace(records, mask="none"))
        )
        to_spool = 0.0 if config.held_out_file else config.held_out
        only_pipes = not config.name and all(source.only_pipes for source in sources)
        with working(work, config.workers) as workers, resuming.own_state(config.spool, name, only_pipes) as state:
            sets = HeldOutSets(state, to_spool, partial(_all_records, unmasked, cutter), config.watch)
            publisher = Publisher(
                config.only(PublishingSettings),
                state,
                accounts,
                sets,
                objective.name,
                tokenizer,
                config.watch,
                stop,
            )
            resumed = resuming.begin(publisher, fixed, config.again)
            sets.begin(sources, config.passes)
            if config.passes == "forever":
                fresh = "fresh masks and a fresh order" if objective.name == "mlm" else "the files in a fresh order"
                log.info("passing over the inputs for ever, with %s each time", fresh)
            resuming.persist(lambda: _run(config, workers, cutter, publisher), publisher)
        if not any(position.has_text for position in accounts.positions.values()):
            raise accounts.rejections.no_text()
        if resumed and not accounts.totals["records"]:
            log.info("nothing is new")
    return accounts.summary()

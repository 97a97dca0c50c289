"""The producer, from top to bottom: `_run` joins the stages, and `produce` gets ready what they need."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.config.produce import (
    CleaningSettings,
    ProduceConfig,
    PublishingSettings,
    ReadingSettings,
    RecordSettings,
    TokenizerSettings,
)
from mlm_pretrain.formats.problems import Grace, Stopped
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cleaning.cleaner import Cleaner
from producer.cleaning.decontaminate import Decontaminator
from producer.cleaning.digests import DigestSet, drop_copies, take_part
from producer.cleaning.dropped_samples import DroppedSamples
from producer.cleaning.holdout import Stage
from producer.cleaning.holdout_file import HoldoutFile
from producer.cleaning.junk import JunkFilter
from producer.cleaning.kept_out_files import texts_to_keep_out
from producer.publishing import loop, resuming
from producer.publishing.holdout_sets import HoldoutSets
from producer.publishing.publisher import Publisher
from producer.publishing.state import State
from producer.publishing.stats import Stats
from producer.records.batching import Batch, Record, batched
from producer.records.causal import CausalRecords, Chunker
from producer.records.masked import MaskedRecords
from producer.records.max_length import warn_of_length
from producer.records.mixing import Feed
from producer.records.segmenting import Segmenter
from producer.records.vocabulary import fit_to_model, sample
from producer.records.workers import Work, Workers, working
from producer.sources.inputs import Source, sources_of
from producer.sources.pipes import Pipe, turns
from producer.sources.reader import KEPT, Reader
from producer.sources.watching import InputWatcher

_MIXTURE_AHEAD = 8  # batches


def _run(
    config: ProduceConfig, workers: Workers, chunker: Chunker, publisher: Publisher, cleaner: Cleaner | None
) -> None:
    """Go on from the committed state, to the end of the passes."""
    state, stats, stop = publisher.state, publisher.stats, publisher.stop
    enough = min(config.shard_records, 100) * chunker.max_length
    watcher = InputWatcher(stats.sources, config.quiet_seconds, enough, stop) if config.watch else None
    finished = watcher.finished if watcher else lambda _: True
    is_fit = cleaner.may_hold_out if cleaner else lambda _: True
    held_out = HoldoutFile(config.held_out_file, config.held_out, state, is_fit) if config.held_out_file else None
    if (config.clean or config.held_out) and len(stats.sources) > 1:
        # Which source keeps a text that two have depends on how far each has read, so that must not vary with workers.
        workers = workers._replace(prefetch=_MIXTURE_AHEAD)

    def batches(feed: Feed, set_aside: Callable[[Source], Stage]) -> Iterator[Batch]:
        for number in feed.pass_numbers():
            text = feed.reader.read(number)
            text = take_part(text, *config.part_of)
            if config.deduplicate:
                text = drop_copies(text, DigestSet(state, feed.source.key, number))
            hold_out = _then(held_out.hold_out, set_aside(feed.source)) if held_out else set_aside(feed.source)
            select = cleaner.stage(feed.source.key, number, hold_out) if cleaner else hold_out
            yield from batched(text, feed.reader.bookmark, select)

    feeds, halt = [], Grace(stop) if publisher.is_live else stop
    pipes = {path: Pipe(source, path, stop) for source in stats.sources for path in source.live_pipes}
    stats.positions = state.positions(stats.sources)
    for source, position in stats.positions.items():
        seed = [config.seed, source.seed, *config.part_of]
        others = [other for other in stats.sources if other is not source]
        old_until, once = publisher.held_out.old_until, config.passes == 1 and not others
        reader = Reader(source, seed, state, stats.rejections, finished, halt, old_until, others, once, pipes)
        hooks = stats.add_batch, state.forget_pass, publisher.after_batch
        feeds.append(Feed(reader, position, config.passes, chunker, *hooks))

    def look() -> None:
        set_aside = publisher.held_out.stages(is_fit)
        if cleaner:
            cleaner.begin()
        for feed in feeds:
            feed.follow(workers.started(batches(feed, set_aside), feed.reader.seed, feed.position.batches, feed.ahead))

    looks = watcher.looks() if watcher else turns(pipes.values(), stop)
    loop.run(feeds, looks, look, publisher, config.quiet_seconds)


def _then(first: Stage, second: Stage) -> Stage:
    return lambda passages: first(passages) + second([one for one in passages if one.fate == KEPT])


def _cleaner(
    config: CleaningSettings, kept_out: Decontaminator | None, tokenizer: Tokenizer, state: State, stats: Stats
) -> Cleaner | None:
    if not config.clean and not kept_out:
        return None
    junk, stats.samples = JunkFilter(tokenizer) if config.clean else None, DroppedSamples(state, state.folder)
    return Cleaner(state, junk, kept_out, bool(config.held_out), stats.add_losses, stats.samples)


def _work(objective: str, tokenizer: Tokenizer, segmenter: Segmenter, length: int, settings: RecordSettings) -> Work:
    return CausalRecords(tokenizer) if objective == "causal" else MaskedRecords(tokenizer, segmenter, length, settings)


def _all_records(work: Callable[[], Work], chunker: Chunker, sections: Sequence[Section]) -> list[Record]:
    result = work()(sections, [0])
    full, tail = chunker.cut(list(result.uncut))
    return [*result.records, *full, *([chunker.record(tail)] if tail else [])]


def produce(config: ProduceConfig, stop: threading.Event) -> dict[str, Any]:
    """Produce until the passes are done or `stop` is set, and return the summary."""
    own = [config.spool, config.held_out_file, config.user_dictionary, config.train_tokenizer and config.tokenizer]
    sources = sources_of(config.only(ReadingSettings), own, config.watch)
    segmenter = Segmenter(config.user_dictionary)
    try:
        files.make_folder(config.spool)
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"{config.spool} is not a folder. Give --spool a folder, or a path to make one at.") from None
    with closing(Stats(sources, config.passes)) as stats, suppress(Stopped):
        if config.passes != 1 or config.train_tokenizer or len(sources) > 1:
            for source in sources:
                source.copy_pipes(config.spool, stop)
        kept_out = Decontaminator(texts_to_keep_out(config.keep_out, sources, stop)) if config.keep_out else None
        to_file, to_spool = (config.held_out, 0.0) if config.held_out_file else (0.0, config.held_out)
        texts = sample(sources, config.seed, to_file, stop)
        tokenizer, objective, longest = fit_to_model(config.only(TokenizerSettings), texts)
        name, fixed, tokenizer = resuming.identify(config, sources, tokenizer, objective.name, longest)
        warn_of_length(length := fixed["max_length"], config.model or tokenizer.name, longest)
        stats.tokenizer = tokenizer
        chunker, records = Chunker(tokenizer, length), config.only(RecordSettings)
        work = _work(objective.name, tokenizer, segmenter, length, records)
        unmasked = partial(_work, objective.name, tokenizer, segmenter, length, replace(records, mask="none"))
        only_pipes = not config.name and all(source.only_pipes for source in sources)
        with working(work, config.workers) as workers, resuming.own_state(config.spool, name, only_pipes) as state:
            sets = HoldoutSets(state, config.spool, to_spool, partial(_all_records, unmasked, chunker), config.watch)
            publisher = Publisher(
                config.only(PublishingSettings),
                state,
                stats,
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
            cleaner = _cleaner(config.only(CleaningSettings), kept_out, tokenizer, state, stats)
            resuming.persist(lambda: _run(config, workers, chunker, publisher, cleaner), publisher)
        if not any(position.has_text for position in stats.positions.values()):
            raise stats.rejections.no_text()
        if resumed and not stats.totals["records"]:
            log.info("nothing is new")
    return stats.summary()

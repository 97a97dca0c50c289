"""The producer, from top to bottom. Each part gets its own group of the settings here, once.

sources ──▶ cleaning ──▶ records ──▶ publishing
passages    what is kept   records     shards and held-out sets
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.config.produce import (
    CleaningSettings,
    ProduceConfig,
    PublishingSettings,
    ReadingSettings,
    RecordSettings,
    RunningSettings,
    TokenizerSettings,
)
from mlm_pretrain.formats import pairs
from mlm_pretrain.formats.problems import Stopped
from mlm_pretrain.text.sentence_modules import is_embedding_model
from producer.cleaning.cleaner import Cleaner
from producer.cleaning.decontaminate import Decontaminator
from producer.cleaning.kept_out_files import texts_to_keep_out
from producer.publishing import loop, resuming
from producer.publishing.holdout_sets import HoldoutSets
from producer.publishing.publisher import Publisher, manifest_of
from producer.publishing.stats import Stats
from producer.records.batching import Batch, batched
from producer.records.causal import CausalRecords, Chunker
from producer.records.masked import MaskedRecords
from producer.records.max_length import warn_of_length
from producer.records.mixing import Feed
from producer.records.segmenting import Segmenter
from producer.records.vocabulary import fit_to_model, sample
from producer.records.workers import Workers, working
from producer.sources.arrivals import Arrivals
from producer.sources.inputs import Source, sources_of
from producer.sources.reader import Reader
from producer.sources.rejections import Rejections

_MIXTURE_PREFETCH = 8  # batches


def produce(config: ProduceConfig, stop: threading.Event) -> dict[str, Any]:
    """Produce until the passes are done or `stop` is set, and return the summary."""
    own = [config.spool, config.held_out_file, config.user_dictionary, config.train_tokenizer and config.tokenizer]
    seek_pairs = is_embedding_model(config.model or config.tokenizer or "")
    sources = sources_of(config.only(ReadingSettings), own, config.watch, seek_pairs=seek_pairs)
    segmenter, rejections = Segmenter(config.user_dictionary, config.encoding), Rejections()
    try:
        files.make_folder(config.spool)
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"{config.spool} is not a folder. Give --spool a folder, or a path to make one at.") from None
    with closing(Stats(sources, config.passes, rejections)) as stats, suppress(Stopped):
        if config.passes != 1 or config.train_tokenizer or len(sources) > 1:  # Each of these reads the text again.
            for source in sources:
                source.copy_pipes(config.spool, stop)
        _produce(config, sources, segmenter, rejections, stats, stop)
    return stats.summary()


def _produce(
    config: ProduceConfig,
    sources: Sequence[Source],
    segmenter: Segmenter,
    rejections: Rejections,
    stats: Stats,
    stop: threading.Event,
) -> None:
    cleaning, running = config.only(CleaningSettings), config.only(RunningSettings)
    publishing = config.only(PublishingSettings)
    test_sets = Decontaminator(texts_to_keep_out(config.keep_out, sources)) if config.keep_out else None

    # The tokenizer and the record length are part of the name that the producer's state is kept under.
    texts = sample(sources, config.seed, cleaning.share_to_file, stop)  # read only by --train-tokenizer
    tokenizer, objective, longest = fit_to_model(config.only(TokenizerSettings), texts)
    if objective.name == "causal" and any(source.reading.pair_fields not in (None, pairs.AUTO) for source in sources):
        raise UserError("pairs are for an encoder, and this model is causal. Give --pair-fields none.")
    name, fixed, tokenizer = resuming.identify(config, sources, tokenizer, objective.name, longest)
    warn_of_length(length := fixed["max_length"], config.model or tokenizer.name, longest)
    chunker, records = Chunker(tokenizer, length), config.only(RecordSettings)
    work = MaskedRecords(tokenizer, segmenter, length, records) if objective.name == "mlm" else CausalRecords(tokenizer)

    # Which source keeps a text that two have depends on how far each has read, so that must not vary with workers.
    prefetch = _MIXTURE_PREFETCH if (config.clean or config.held_out) and len(sources) > 1 else None
    only_pipes = not config.name and all(source.only_pipes for source in sources)
    with (
        working(work, config.workers, prefetch) as workers,
        resuming.own_state(config.spool, name, only_pipes) as state,
    ):
        # Publish what a crash left staged, and take up the state.
        stats.tokenizer, rejections.overflow = tokenizer, state.folder / resuming.REJECTED
        sets = HoldoutSets(state, config.spool, work, chunker, config.watch)
        manifest = manifest_of(sources, objective.name, tokenizer)
        publisher = Publisher(publishing, sources, manifest, state, sets, stats, running.watch, stop)
        publisher.recover()
        resumed = resuming.begin(state, sources, fixed, config.again, stop)
        sets.begin(sources, config.passes, cleaning.share_to_spool)
        if config.passes == "forever":
            fresh = "fresh masks and a fresh order" if objective.name == "mlm" else "the files in a fresh order"
            log.info("passing over the inputs for ever, with %s each time", fresh)

        def from_committed_state() -> None:
            """The stages hold text that was read ahead, so each attempt has new ones."""
            arrivals = Arrivals(running, sources, min(config.shard_records, 100) * length, stop)
            cleaner = Cleaner(cleaning, state, state.folder, tokenizer, test_sets, sets.holdout, stats.add_losses)
            feeds, stats.positions, stats.samples = [], state.positions(sources), cleaner.samples
            for source, position in stats.positions.items():
                seed = [config.seed, source.seed, *cleaning.part_of]
                reader = Reader(source, seed, state, rejections, arrivals, sets.old_until)
                hooks = stats.add_batch, state.forget_pass, publisher.after_batch
                feeds.append(Feed(reader, position, config.passes, chunker, *hooks))
            look = partial(_read_on, feeds, cleaner, workers)
            loop.run(feeds, arrivals.looks(), look, publisher, running.quiet_seconds)

        loop.retry_on_full_disk(from_committed_state, publisher, sources, stop)

    if not any(position.has_text for position in stats.positions.values()):
        raise rejections.no_text()
    if resumed and not stats.totals["records"]:
        log.info("nothing is new")


def _read_on(feeds: Sequence[Feed], cleaner: Cleaner, workers: Workers) -> None:
    """Give each feed the text that is at hand beyond its position. Nothing is read until a feed asks for a record."""
    cleaner.forget_unsaved()
    for feed in feeds:
        feed.follow(workers.started(_batches(feed, cleaner), feed.reader.seed, feed.position.batches, feed.ahead))


def _batches(feed: Feed, cleaner: Cleaner) -> Iterator[Batch]:
    for number in feed.pass_numbers():
        passages = cleaner.by_document(feed.reader.read(number), feed.source.key, number)
        yield from batched(passages, feed.reader.bookmark, cleaner.by_batch(feed.source.key, number))

"""What the log says of a run as it starts."""

from collections.abc import Callable
from pathlib import Path

from mlm_pretrain.common import counted, log
from mlm_pretrain.config.recipes import RECIPES
from mlm_pretrain.run.checkpoints import Checkpoint
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.supply import Claim
from mlm_pretrain.training.step import Learner


def announce(model: str, out: Path, learner: Learner, checkpoint: Checkpoint | None, claims: Claims) -> None:
    millions = sum(parameter.numel() for parameter in learner.model.network.parameters()) / 1e6
    log.info("%s (%.1f million parameters) on %s", model, millions, learner.describe())
    settings = learner.optimizing
    steps = f"{settings.max_steps or 'any number of'} steps"
    log.info(
        "%s %s: %s of %s records, peak rate %g after %d steps of warm-up",
        f"resuming at step {checkpoint.progress.step} of" if checkpoint else "starting",
        *(out, steps, settings.step_in_words, settings.lr, settings.warmup_steps),
    )
    if settings.max_steps and (settings.warmup_steps or 0) >= settings.max_steps:
        log.warning("the run ends within its warm-up, so the rate never peaks or decays. Lower --warmup-steps.")
    for other in claims.others():
        if held := other.numbers():
            advice = "is running" if other.is_live() else f"has stopped. {other.how_to_release()}"
            log.info("another run holds %s of this spool: %s %s", counted(len(held), "shard"), other.owner(), advice)


def claim_warnings(rate: float | None, lowercase: bool) -> Callable[[Claim], None]:
    """Say once each that shards ignore a mask rate which is not the usual one, and that their case is not the run's."""
    rate_unsaid, case_unsaid = rate != RECIPES["default"].mask_rate, True

    def on_claim(claim: Claim) -> None:
        nonlocal rate_unsaid, case_unsaid
        if case_unsaid and claim.shard.manifest.lowercase not in (None, lowercase):
            case_unsaid = False
            log.warning(
                "the producer of %s %s, but this run's tokenizer %s, so its checkpoints will read text otherwise than "
                "they were trained. Give both programs the same --lowercase or --no-lowercase.",
                *(claim.name, *(("kept capitals", "lowercases") if lowercase else ("lowercased", "keeps capitals"))),
            )
        if rate_unsaid and claim.contents.labelled_records:
            rate_unsaid = False
            log.warning(
                "the mask rate of %g has no effect on %s, which is already masked. Produce shards with --mask none.",
                *(rate, claim.name),
            )

    return on_claim

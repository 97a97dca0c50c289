"""Recipes: an optimizer, and the defaults that suit it."""

from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from mlm_pretrain.config.train import OptimizingSettings

T = TypeVar("T")
Settings = TypeVar("Settings", bound=OptimizingSettings)
_BASE_WIDTH = 768
# Warm-ups for a run without a horizon. A new model needs a longer one the larger it is.
_SHORT_WARMUP, _BASE_WARMUP = 20, 1000
# For a masked model that the default recipe continues. docs/performance.md#on-a-task says how they were chosen.
_ADAPTING_MASK_RATE = 0.3
_ADAPTING_LR_BY_SIZE, _HIGHEST_ADAPTING_LR = 1.5, 6e-3  # The size is layers × width.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    optimizer: Literal["adamw", "adam", "muon"]  # adam's weight decay is coupled; muon leaves the rest to AdamW
    betas: tuple[float, float]
    eps: float
    clip: float | None  # the largest norm of a gradient
    lr_from_scratch: float
    lr_continuing: float
    lr_follows_width: bool = False  # lr_from_scratch is then for `base`, and inversely proportional to the width
    schedule: Literal["linear", "wsd", "constant", "growing"] = "linear"
    warmup_share: float = 0.025
    warmup_steps: int | None = None  # instead of the share
    decay_share: float = 0.2  # of the steps, under wsd
    mask_rate: float = 0.15
    dropout: float | None = None  # None keeps the model's own


RECIPES = {
    "default": Recipe(
        optimizer="adamw", betas=(0.9, 0.98), eps=1e-6, clip=1.0, lr_from_scratch=5e-4, lr_continuing=1e-4
    ),
    "stock": Recipe(
        optimizer="adam",
        betas=(0.9, 0.999),
        eps=1e-8,
        clip=None,
        lr_from_scratch=0.00176,
        lr_continuing=0.00176,
        warmup_steps=3125,
    ),
    "fast": Recipe(
        optimizer="muon",
        betas=(0.9, 0.98),
        eps=1e-8,
        clip=1.0,
        lr_from_scratch=1e-3,
        lr_continuing=1e-4,
        lr_follows_width=True,
        schedule="wsd",
        warmup_share=0.05,
        mask_rate=0.3,
        dropout=0.0,
    ),
}


def resolve(
    settings: Settings, pretrained: bool, width: int = _BASE_WIDTH, masked_layers: int = 0, *, for_vectors: bool = False
) -> Settings:
    """Fill in, from the recipe, the settings that the user left open. A causal model has no `masked_layers`."""
    recipe = RECIPES[settings.recipe]
    if settings.continual:
        warmup_steps = max(_SHORT_WARMUP, 0 if pretrained else round(_BASE_WARMUP * (width / _BASE_WIDTH) ** 2))
        recipe = replace(recipe, schedule="constant", warmup_steps=_given(recipe.warmup_steps, warmup_steps))
        if is_adapting := pretrained and masked_layers and settings.recipe == "default":
            recipe = replace(recipe, mask_rate=_ADAPTING_MASK_RATE)
        if settings.grad_accum == "auto" and settings.lr is None and settings.recipe != "stock":
            # At the full rate, small steps make a base model worse. A narrower model takes more.
            lr = round(recipe.lr_continuing * _BASE_WIDTH / width, 12)
            if for_vectors:
                lr *= 2  # docs/performance.md#embedding-models says how that was chosen.
            elif is_adapting:
                lr = min(float(f"{_ADAPTING_LR_BY_SIZE / (masked_layers * width):.1e}"), _HIGHEST_ADAPTING_LR)
            recipe = replace(recipe, schedule="growing", lr_continuing=lr, lr_follows_width=True)
    length = settings.max_steps or 0
    warmup = _given(settings.warmup_steps, _given(recipe.warmup_steps, round(recipe.warmup_share * length)))
    lr_from_scratch = recipe.lr_from_scratch * (_BASE_WIDTH / width if recipe.lr_follows_width else 1)
    return replace(
        settings,
        lr=_given(settings.lr, recipe.lr_continuing if pretrained else lr_from_scratch),
        schedule=settings.schedule or recipe.schedule,
        warmup_steps=warmup,
        decay_steps=_given(settings.decay_steps, round(recipe.decay_share * length) if length else None),
        mask_rate=_given(settings.mask_rate, recipe.mask_rate),
    )


def dropout_for(settings: OptimizingSettings) -> float | None:
    """The dropout rate to train with, or None for the model's own rates."""
    return _given(settings.dropout, RECIPES[settings.recipe].dropout)


def chosen_mask_rate(settings: OptimizingSettings) -> float | None:
    """The mask rate, unless it is one that the default recipe has."""
    is_adapting = settings.recipe == "default" and settings.continual and settings.mask_rate == _ADAPTING_MASK_RATE
    return None if is_adapting or settings.mask_rate == RECIPES["default"].mask_rate else settings.mask_rate


def _given(value: T | None, default: T) -> T:
    return default if value is None else value

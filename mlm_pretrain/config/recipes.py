"""Recipes: an optimizer, and the defaults that suit it."""

from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from mlm_pretrain.config.train import TrainConfig

T = TypeVar("T")
_BASE_WIDTH = 768


@dataclass(frozen=True, kw_only=True)
class Recipe:
    optimizer: Literal["adamw", "adam", "muon"]  # adam's weight decay is coupled; muon leaves the rest to AdamW
    betas: tuple[float, float]
    eps: float
    clip: float | None  # the largest norm of a gradient
    lr_from_scratch: float
    lr_continuing: float
    lr_follows_width: bool = False  # lr_from_scratch is then for `base`, and inversely proportional to the width
    schedule: Literal["linear", "wsd"] = "linear"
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


def resolve(config: TrainConfig, pretrained: bool, width: int = _BASE_WIDTH) -> TrainConfig:
    """Fill in, from the recipe, the settings that the user left open."""
    recipe = RECIPES[config.recipe]
    warmup = _given(config.warmup_steps, _given(recipe.warmup_steps, round(recipe.warmup_share * config.max_steps)))
    lr_from_scratch = recipe.lr_from_scratch * (_BASE_WIDTH / width if recipe.lr_follows_width else 1)
    return replace(
        config,
        lr=_given(config.lr, recipe.lr_continuing if pretrained else lr_from_scratch),
        schedule=config.schedule or recipe.schedule,
        warmup_steps=warmup,
        decay_steps=_given(config.decay_steps, round(recipe.decay_share * config.max_steps)),
        mask_rate=_given(config.mask_rate, recipe.mask_rate),
    )


def dropout_for(config: TrainConfig) -> float | None:
    """The dropout rate to train with, or None for the model's own rates."""
    return _given(config.dropout, RECIPES[config.recipe].dropout)


def _given(value: T | None, default: T) -> T:
    return default if value is None else value

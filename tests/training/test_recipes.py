import pytest
import torch

from mlm_pretrain.config.recipes import dropout_for, resolve
from mlm_pretrain.training.optimizers import Muon
from tests.models.samples import make_learner, make_records, save_peer, settings, train


@pytest.mark.parametrize(
    ("options", "pretrained", "expected"),
    [
        ({"continual": True}, True, (1e-4, 20, "constant", 0.15)),
        ({"continual": False}, True, (1e-4, 3125, "linear", 0.15)),
        ({"continual": False, "max_steps": 1000}, False, (5e-4, 25, "linear", 0.15)),
        ({"recipe": "stock", "max_steps": 10_000}, True, (0.00176, 3125, "linear", 0.15)),
        (
            {"recipe": "fast", "continual": True, "lr": 0.0, "warmup_steps": 0, "mask_rate": 0.2},
            False,
            (0.0, 0, "constant", 0.2),
        ),
        ({"recipe": "fast", "continual": False}, False, (1e-3, 6250, "wsd", 0.3)),
    ],
)
def test_a_recipe_fills_in_only_what_is_open(options, pretrained, expected):
    config = resolve(settings("base", **options), pretrained, width=768)
    assert (config.lr, config.warmup_steps, config.schedule, config.mask_rate) == expected


def test_only_the_fast_recipes_rate_falls_with_the_width():
    def rate(recipe, width):
        return resolve(settings("base", recipe=recipe), pretrained=False, width=width).lr

    assert rate("fast", 128) == pytest.approx(6 * rate("fast", 768))
    assert rate("default", 128) == rate("default", 768)


def test_dropout_is_the_users_then_the_recipes_then_the_models():
    assert dropout_for(settings("base", recipe="fast", dropout=0.2)) == 0.2
    assert dropout_for(settings("base", recipe="fast")) == 0
    assert dropout_for(settings("base")) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_follows_torchs_muon_and_leaves_the_rest_to_adamw(dtype):
    torch.manual_seed(0)
    start = [torch.randn(shape) / 10 for shape in ((16, 48), (48, 16), (16, 48), (24, 24), (24,))]
    ours, theirs = ([torch.nn.Parameter(tensor.clone()) for tensor in start] for _ in range(2))
    muon = Muon(ours[:-1], torch.optim.AdamW(ours[-1:], lr=0.02), weight_decay=0.5, dtype=dtype)
    momentum = muon.param_groups[-1]["momentum"]
    peer = torch.optim.Muon(theirs[:-1], lr=0.02, weight_decay=0.5, momentum=momentum, adjust_lr_fn="match_rms_adamw")
    optimizers = [muon, peer, torch.optim.AdamW(theirs[-1:], lr=0.02)]
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.05 * (other - first).norm()  # torch's rounds to bf16.


@pytest.mark.parametrize("recipe", ["default", "stock", "fast"])
def test_every_recipe_trains_every_parameter_once_and_learns(tmp_path, recipe):
    save_peer(tmp_path)
    learner, records = make_learner(tmp_path, recipe=recipe), make_records([30] * 7)
    names = {parameter: name for name, parameter in learner.model.network.named_parameters()}
    listed = [names[parameter] for group in learner.optimizer.param_groups for parameter in group["params"]]
    assert sorted(listed) == sorted(name for name in names.values() if not name.startswith("pooler."))
    losses = [train(learner, records, 7 * step, lr=1e-2).loss for step in range(25)]
    assert losses[-1] < losses[0] / 2

"""The running average, on weights whose right average is known."""

import pytest
import torch

from mlm_pretrain.training.ema import EMA


def averaged(weight, average):
    with average.applied():
        return weight.detach().clone()


@pytest.mark.parametrize(("steps", "lag"), [(100, 9), (3000, 270), (100_000, 2000)])
def test_it_follows_a_trend_and_forgets_the_start_but_smooths_noise(steps, lag):
    """Weight 0 is the step, weight 1 starts far away, and the others are noise with a deviation of 1."""
    weight = torch.nn.Parameter(torch.full([200], 1000.0))
    average, noise = EMA({"weight": weight}), torch.randn(4999, 200, generator=torch.Generator().manual_seed(0))
    noise[:, 1] = 0
    for step in range(1, steps + 1):
        weight.data = noise[step % len(noise)]
        weight.data[0] = step
        average.update()
    mean = averaged(weight, average)
    assert steps - mean[0] == pytest.approx(lag, rel=0.15)
    assert abs(mean[1]) < 1e-3 and mean[2:].std() < 0.3
    assert weight[0] == steps, "the live weights are back"


def test_the_live_weights_come_back_after_an_error():
    weight = torch.nn.Parameter(torch.zeros(1))
    average = EMA({"weight": weight})
    weight.data += 1
    with pytest.raises(KeyError), average.applied():
        assert weight == 0
        raise KeyError
    assert weight == 1

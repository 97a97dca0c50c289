import math

from mlm_pretrain.objectives.scoring import describe


def test_a_ruined_models_scores_are_short():
    scores = {"accuracy": 0.0, "labels": 9}
    assert "loss 110.0000, perplexity 5.92e+47," in describe(scores | {"loss": 110, "perplexity": math.exp(110)})
    assert "loss 3.00e+30, perplexity inf," in describe(scores | {"loss": 3e30, "perplexity": None})
    assert "loss 7.0000, perplexity 1,096.63," in describe(scores | {"loss": 7, "perplexity": math.exp(7)})

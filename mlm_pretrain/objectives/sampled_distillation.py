"""Learning from a teacher, with the masked loss of sampled_mlm.py."""

from mlm_pretrain.objectives.distillation import Distillation


class SampledDistillation(Distillation):
    samples_vocabulary = True


OBJECTIVE = SampledDistillation

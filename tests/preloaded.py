"""What the fork server imports once, so that no test's process has to."""

import gc
import importlib

for name in (
    "mlm_pretrain.cli",
    "mlm_pretrain.service",
    "numpy.ma",
    "tests.faults",
    "tests.trainers",
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "transformers.models.bert.tokenization_bert",
):
    importlib.import_module(name)
gc.freeze()  # Or the first full collection would copy every page that a fork shares.

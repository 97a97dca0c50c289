"""Report running out of memory as that, and give back what the failed work took."""

import gc
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlm_pretrain.common import UserError
from mlm_pretrain.hardware.memory import is_out_of_memory

FOR_A_MODEL = "Free some (nvidia-smi shows what holds a GPU's), or use a smaller model or another --device."


class OutOfMemory(UserError):
    """Nothing is wrong with the model or the input."""


@contextmanager
def explaining(doing: str, remedy: str = FOR_A_MODEL) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # "Cannot allocate memory" is the system's error, when a file of weights cannot be mapped.
        if not is_out_of_memory(error) and "Cannot allocate memory" not in str(error):
            raise
        on_gpu = isinstance(error, torch.OutOfMemoryError) or re.search("CUDA|CUBLAS|CUDNN", str(error))
        traceback.clear_frames(error.__traceback__)  # The frames hold the tensors.
        gc.collect()
        torch.cuda.empty_cache()  # For a trainer on the same GPU.
        raise OutOfMemory(f"The {'GPU' if on_gpu else 'machine'} ran out of memory while {doing}. {remedy}") from None

"""What every part needs: errors, durable files, locks, signals, the log and the model hub."""

import logging

from mlm_pretrain.common.errors import BadShard, UserError, cause_of, require_format
from mlm_pretrain.common.formatting import counted

__all__ = ["BadShard", "UserError", "cause_of", "counted", "log", "require_format"]

log = logging.getLogger("mlm_pretrain")  # One for both programs: no line names a module, and modules are private.

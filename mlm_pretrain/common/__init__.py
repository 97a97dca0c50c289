"""What every part needs: errors, durable files, locks, signals, the log and the model hub."""

import logging

from mlm_pretrain.common.errors import CRASHED, REFUSED, BadShard, UserError, cause_of, require_format
from mlm_pretrain.common.files import user_path
from mlm_pretrain.common.formatting import counted

__all__ = ["CRASHED", "REFUSED", "BadShard", "UserError", "cause_of", "counted", "log", "require_format", "user_path"]

log = logging.getLogger("mlm_pretrain")  # One for both programs: no line names a module, and modules are private.

"""Packages that only some models and inputs need."""

import importlib
import importlib.util
import os
import shlex
import subprocess

from mlm_pretrain.common import log


def provide(package: str, extra: str, needer: str) -> bool:
    """Whether the package is there. Under `run.sh`, its extra is installed first if it is not."""
    if not importlib.util.find_spec(package) and (install := os.environ.get("MLM_PRETRAIN_INSTALL")):
        log.info("installing %s, which %s needs", package, needer)
        subprocess.run([extra if word == "EXTRA" else word for word in shlex.split(install)])  # A failure says why.
        importlib.invalidate_caches()
    return importlib.util.find_spec(package) is not None

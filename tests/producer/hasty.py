"""The producer, with waits that are a fiftieth as long."""

import sys

import producer.pipeline  # noqa: F401 - It imports the modules that have the waits.
from producer import cli

WAITS = [f"{name}_SECONDS" for name in ("SAVE", "SHARD", "GATHER", "TURN", "POLL", "RETRY")]

for module in [module for name, module in sys.modules.items() if name.startswith("producer.")]:
    for name in vars(module).keys() & WAITS:
        setattr(module, name, getattr(module, name) / 50)
sys.exit(cli.main())

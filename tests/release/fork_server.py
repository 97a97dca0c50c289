"""Starts `python WORDS` in milliseconds, by forking. It imports the libraries once, and no version of the project.

Its argument is a folder for bytecode. Each line of standard input is a request in JSON: a process to start, or the
id of one to poll.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

LIBRARIES = [
    "torch._dynamo",
    "bert4torch.models",
    "bert4torch.callbacks",
    "transformers.pipelines",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "fastapi",
    "uvicorn",
    "pyarrow.parquet",
    "rjieba",
]


def become(words, code, cwd, env, stdin, out, log):
    os.setsid()
    for descriptor, path in enumerate([stdin, out, log]):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if descriptor else os.O_RDONLY), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The tests may run in the background, or under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.chdir(cwd)
    os.environ.update(env, PYTHONPATH=code)
    sys.path.insert(0, code)
    for package in ("mlm_pretrain", "producer"):
        assert Path(importlib.import_module(package).__file__).parent == Path(code, package)
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def start(request):
    if pid := os.fork():
        return pid
    status = 1
    try:
        become(**request)
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status if isinstance(status, int) else 1)


def poll(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


if __name__ == "__main__":
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in LIBRARIES:
        importlib.import_module(name)
    sys.dont_write_bytecode, sys.pycache_prefix = False, sys.argv[1]  # Or each fork might compile the project anew.
    sys.stdout.flush()
    gc.freeze()  # Or the first full collection would copy every page that a fork shares.
    for request in map(json.loads, requests):
        print(json.dumps(poll(request) if isinstance(request, int) else start(request)), file=answers, flush=True)

#!/usr/bin/env bash
# Sets up the environment once, then runs a command. It works from any directory.
#
#   ./run.sh INPUT [FLAGS]    train the model of pretrain.toml on text, and restart the trainer if it crashes
#   ./run.sh [FLAGS]          the same on the shards that arrive in the spool of pretrain.toml
#   ./run.sh produce INPUT    turn text into shards, with the settings of pretrain.toml
#   ./run.sh stop             end the run of pretrain.toml with a checkpoint
#   ./run.sh demo             see it all work, with nothing to download
#   ./run.sh COMMAND ...      any other command of mlm-pretrain; `./run.sh help` lists them
#   ./run.sh test             lint, types and tests; or one of --slow, --soak and --gpu
#
# PYTHON names the interpreter to build the environment from, and MLM_PRETRAIN_VENV where it goes (.venv).
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
venv=${MLM_PRETRAIN_VENV:-$here/.venv}

# The first Python that is new enough, unless a later one has torch: that may be the build that fits the GPU.
find_python() {
    local name first=
    for name in "$@"; do
        "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
        if "$name" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null; then
            first=$name
            break
        fi
        first=${first:-$name}
    done
    [[ -n $first ]] && echo "$first"
}

candidates=(python3 python python3.13 python3.12 python3.11 python3.14)
[[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
if [[ -f $venv/.installed ]] && "$venv/bin/python" -c '' 2>/dev/null; then
    python=$venv/bin/python
elif ! python=$(find_python "${candidates[@]}"); then
    echo "error: this needs Python 3.11 or later, and none of these is: ${candidates[*]}." >&2
    echo "Install one (apt install python3.11-venv, conda create -n py python=3.12, or uv python install 3.12)," \
        "and if it is not on PATH, name it: PYTHON=/path/to/python3 $0" >&2
    exit 2
fi

case ${1:-} in
-h | --help) exec sed -n '2,/^set /s/^# \{0,1\}//p' "$here/run.sh" ;;
test) extras=dev ;;
serve) extras=serve ;;
*) extras= ;;
esac

# The first word is a command, or else text to train on.
command=${1:-}
case $command in
--version | help | train | produce | test | demo | stop | finish | rewind | release | status | report | export) ;;
extend | inspect | eval | finetune | fill-mask | serve | chat) ;;
"" | -* | *[/.*?]*) command= ;;
*) [[ ! -e $command ]] || command= ;;
esac

case $command in
"" | train | eval | demo | serve | chat | finetune | test) gpu=yes ;;
*) gpu= ;;
esac

# Each branch ends in exec, so a signal to this process reaches the program itself.
run() { exec "$python" "$here/scripts/in_environment.py" "$venv" "$extras" "$gpu" "$@"; }
config=(--config "$here/pretrain.toml") # A later --config replaces it, and flags override it.

case $command in
"") run -m mlm_pretrain.cli.supervisor "${config[@]}" "$@" ;;
train) run -m mlm_pretrain.cli.supervisor "${@:2}" ;;
produce) run -m producer "${config[@]}" "${@:2}" ;;
stop | finish | rewind | release | status | report | export) run -m mlm_pretrain "$1" "${config[@]}" "${@:2}" ;;
test) run "$here/scripts/check.py" "${@:2}" ;;
*) run -m mlm_pretrain "$@" ;;
esac

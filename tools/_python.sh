# Sourced by the launchers. Sets TOOLS, and PYTHON: an active environment's, else the checkout's.
TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=python3
    if [[ -z ${VIRTUAL_ENV:-} && -x $TOOLS/../.venv/bin/python ]]; then
        PYTHON=$TOOLS/../.venv/bin/python
    fi
fi
export PYTHONPATH=$TOOLS/..${PYTHONPATH:+:$PYTHONPATH}

# launch PROCESSES SCRIPT [ARGUMENTS]
launch() {
    # The seconds that the ranks get to save after a signal.
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-300}
    if [[ $(trap -p HUP) == *"''"* ]]; then  # nohup, which torchrun would undo
        export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGQUIT
    fi
    exec "$PYTHON" -m torch.distributed.run \
        --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" \
        --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" \
        --max-restarts="${MAX_RESTARTS:-${PET_MAX_RESTARTS:-0}}" \
        --nproc-per-node="$1" "$TOOLS/$2" --launcher pytorch "${@:3}"
}

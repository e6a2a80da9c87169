#!/usr/bin/env bash
# One task for each GPU. Settings: GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS and PORT.
set -euo pipefail
[[ $# -ge 3 ]] || { echo "Usage: $0 PARTITION JOB CONFIG [train options]" >&2; exit 2; }
source "$(dirname "$0")/_python.sh"
GPUS=${GPUS:-8}
GPUS_PER_NODE=${GPUS_PER_NODE:-$((GPUS < 8 ? GPUS : 8))}
export MASTER_PORT=${PORT:-${MASTER_PORT:-29500}}
# SRUN_ARGS is a list of words, so it stays unquoted.
exec srun --partition="$1" --job-name="$2" --gres="gpu:$GPUS_PER_NODE" \
    --ntasks="$GPUS" --ntasks-per-node="$GPUS_PER_NODE" --cpus-per-task="${CPUS_PER_TASK:-12}" \
    --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
    "$PYTHON" -u "$TOOLS/train.py" --launcher slurm "$3" "${@:4}"

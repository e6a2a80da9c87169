#!/usr/bin/env bash
# N processes on this node. Several nodes: set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
# With MAX_RESTARTS, all processes start again and resume when one dies.
set -euo pipefail
[[ $# -ge 2 ]] || { echo "Usage: $0 CONFIG N [train options]" >&2; exit 2; }
source "$(dirname "$0")/_python.sh"
launch "$2" train.py "$1" "${@:3}"

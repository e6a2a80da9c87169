#!/usr/bin/env bash
set -euo pipefail
[[ $# -ge 3 ]] || { echo "Usage: $0 CONFIG CHECKPOINT N [test options]" >&2; exit 2; }
source "$(dirname "$0")/_python.sh"
launch "$3" test.py "$1" "$2" "${@:4}"

#!/bin/sh
# RunPod and similar hosts set PORT and MODEL_NAME. Our own variables and flags beat them.
set -eu
export COMPLETIOND_PORT="${COMPLETIOND_PORT:-${PORT:-}}"
export COMPLETIOND_MODEL="${COMPLETIOND_MODEL:-${MODEL_NAME:-}}"
case "${1:-}" in
  serve | run | score | generate | compare | worker | check) exec completiond "$@" ;;
  *) exec completiond serve "$@" ;;
esac

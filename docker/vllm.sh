#!/bin/sh
# The images' `vllm`. Charts name `vllm serve` as the command, which takes the place of the
# entrypoint, so without this they would start vLLM's own server.
case "${1:-}" in
  serve) exec sh "$(dirname "$0")/../entrypoint.sh" "$@" ;;
  *) exec python3 -m vllm.entrypoints.cli.main "$@" ;;
esac

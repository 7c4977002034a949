#!/bin/sh
# The image's entry point. It runs the program that its first argument names, or else nemo-vlm-train.
# Each step replaces the one before, so that `docker stop` signals the program itself.
nvidia=/opt/nvidia/nvidia_entrypoint.sh

command -v -- "${1:-}" >/dev/null || set -- nemo-vlm-train "$@"

if [ -x "$nvidia" ]; then
    # It sets up CUDA's forward compatibility. Its banner goes to stderr, and the program gets stdout.
    exec "$nvidia" sh -c 'exec "$@" >&3 3>&-' sh "$@" 3>&1 >&2
fi
exec "$@"

#!/bin/sh
# Installs this checkout, for the Makefile and the Dockerfile alike.
#
#   scripts/install.sh PYTHON PIP_ARGUMENTS...      such as: scripts/install.sh python3 .
#
# An image's own torch is kept. Anywhere else the versions are those of requirements.txt, and
# TORCH_INDEX, if set, is where torch comes from.
set -eu
python=$1
shift
cd "$(dirname "$0")/.."

own_torch=$("$python" -c '
import importlib.metadata as metadata, sys
if sys.prefix == sys.base_prefix:  # not a virtual environment
    print(*(torch.version for torch in metadata.distributions(name="torch")))')

if [ -n "$own_torch" ]; then
    exec "$python" -m pip install "torch==$own_torch" "$@"
fi
if [ -n "${TORCH_INDEX:-}" ]; then
    "$python" -m pip install --constraint requirements.txt --index-url "$TORCH_INDEX" torch
fi
exec "$python" -m pip install --constraint requirements.txt "$@"

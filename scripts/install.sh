#!/bin/sh
# Installs this checkout or its dependencies, for the Makefile and the Dockerfile alike.
#
#   scripts/install.sh PYTHON PIP_ARGUMENTS...      such as: scripts/install.sh python3 .
#
# An image's own torch and torchvision are kept. Anywhere else the versions are those of
# requirements.txt, and TORCH_INDEX, if set, is where torch and torchvision come from.
set -eu
python=$1
shift
cd "$(dirname "$0")/.."

case "$*" in
    *torchvision*) torchvision=torchvision ;;
    *) torchvision= ;;
esac
own=$("$python" -c '
import importlib.metadata as metadata, sys
if sys.prefix == sys.base_prefix:  # not a virtual environment
    for name in ("torch", "torchvision"):
        for package in metadata.distributions(name=name):
            print(f"{name}=={package.version}")
            break')

if [ -n "$own" ]; then
    "$python" -m pip install $own "$@"
else
    if [ -n "${TORCH_INDEX:-}" ]; then
        "$python" -m pip install --constraint requirements.txt --index-url "$TORCH_INDEX" \
            torch $torchvision
    fi
    "$python" -m pip install --constraint requirements.txt "$@"
fi

# transformers imports torchvision wherever it is installed, so a wrong build breaks every model.
if [ -n "$torchvision" ] && ! "$python" -c 'import torchvision' 2>/dev/null; then
    echo "Error: torchvision does not import beside this build of torch. Take both from one" \
        "index, or leave torchvision out (for the image, --build-arg EXTRAS=optuna,quantize)." >&2
    exit 1
fi

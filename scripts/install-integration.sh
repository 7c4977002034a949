#!/bin/sh
# Installs the Debian packages that `make test-integration` needs, unless they are all there.
set -eu
packages="buildah git iproute2 mmdebstrap munge slurm-client slurmctld slurmd"

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "The integration tests build images and network namespaces. Run them as root on Debian." >&2
    exit 1
fi
missing=
for package in $packages; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null || true)
    [ "$status" = installed ] || missing="$missing $package"
done
if [ -n "$missing" ]; then
    # An unrelated source that is out of reach is no reason to stop.
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 $missing
fi

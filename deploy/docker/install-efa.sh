#!/bin/bash
# Installs AWS's libfabric and NCCL plugin from the EFA installer of the given version.
set -euo pipefail

version=${1:?usage: install-efa.sh VERSION}
work=$(mktemp -d)
export DEBIAN_FRONTEND=noninteractive

apt-get update
apt-get install --yes --no-install-recommends ca-certificates curl
curl --fail --silent --show-error --location --retry 3 \
    "https://efa-installer.amazonaws.com/aws-efa-installer-$version.tar.gz" |
    tar -xz -C "$work" --strip-components=1
# The kernel module and the limits are the host's, and no EFA device is there to verify.
(cd "$work" && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify)
rm -rf "$work" /var/lib/apt/lists/*

# The plugin's folder differs between releases, and in NVIDIA's images it is only named
# libnccl-net-ofi.so. As libnccl-net.so, NCCL loads it with no NCCL_NET_PLUGIN.
plugin=$(find /opt/amazon/ofi-nccl -name 'libnccl-net*.so' -print -quit 2>/dev/null || true)
if [[ -z $plugin ]]; then
    echo "EFA installer $version left no NCCL plugin in /opt/amazon/ofi-nccl; use a newer one." >&2
    exit 1
fi
ln -sf "$plugin" /usr/lib/libnccl-net.so
printf '%s\n' /opt/amazon/efa/lib "$(dirname "$plugin")" >/etc/ld.so.conf.d/000-preflight-efa.conf
ldconfig

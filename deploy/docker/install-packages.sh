#!/bin/bash
# Installs those of the named Debian packages that are missing. A base that has them all needs
# no network, and keeps a vendor's own RDMA libraries.
set -euo pipefail

missing=()
for package in "$@"; do
    status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null || true)
    [[ $status == installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${missing[@]}"
rm -rf /var/lib/apt/lists/*

#!/bin/bash
# Makes the MPI in PREFIX use EFA's libfabric, where that is installed.
#
# A process loads one libfabric.so.1. MPI starts first, and with its own copy loaded, AWS's NCCL
# plugin would find no EFA device and NCCL would fall back to sockets.
set -euo pipefail

bundled=${1:?usage: share-libfabric.sh PREFIX}/mpich/lib/mpich/libfabric.so.1
efa=/opt/amazon/efa/lib/libfabric.so.1
if [[ -e $bundled && -e $efa ]]; then
    ln -sf "$efa" "$bundled"
fi

#!/bin/bash
# nvcc and cuobjdump of CUDA 12 and 13, for the tests of nccl-tests/.
set -euo pipefail

for version in 12.9 13.0; do
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/preflight-testbeds/nvcc-${version%.*}
    if [[ ! -x $prefix/bin/nvcc || ! -x $prefix/bin/cuobjdump ]]; then
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
            "cuda-nvcc-impl=$version" "cuda-cuobjdump=$version"
    fi
done

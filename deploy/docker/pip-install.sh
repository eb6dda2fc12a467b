#!/bin/bash
# pip install, from /mnt/wheels alone where the build was given wheels.
set -euo pipefail

if compgen -G '/mnt/wheels/*.whl' >/dev/null; then
    export PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/wheels
fi
exec pip install --no-cache-dir --disable-pip-version-check "$@"

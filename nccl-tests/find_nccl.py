"""Prints the NCCL library that torch loads, the folder of its headers, and torch's CUDA library.

With NCCL_HOME set, that NCCL is taken instead, and the third line is empty.
"""

import ctypes
import os
import re
import sys
from pathlib import Path


def loaded(name: str) -> Path | None:
    found = re.search(
        rf" (/.*/{re.escape(name)}[.0-9]*)$", Path("/proc/self/maps").read_text(), re.M
    )
    return Path(found[1]) if found else None


def library_of_torch() -> Path:
    import torch

    return loaded("libnccl.so") or sys.exit(
        f"torch {torch.__version__} loads no libnccl.so: it is a CPU build, or has NCCL linked in. "
        "Install a CUDA wheel, set NCCL_HOME, or leave nccl-tests out."
    )


def headers_of(library: Path) -> Path:
    """nccl-tests picks its features by the header's version, so it has to be the library's."""
    version = ctypes.c_int()
    ctypes.CDLL(str(library)).ncclGetVersion(ctypes.byref(version))
    # A wheel has lib/ beside include/; Debian's packages have lib/ARCH/.
    for folder in (parent / "include" for parent in library.parents[1:3]):
        header = folder / "nccl.h"
        pattern = rf"#define\s+NCCL_VERSION_CODE\s+{version.value}\b"
        if header.exists() and re.search(pattern, header.read_text()):
            return folder
    sys.exit(f"{library} is NCCL {version.value}, and no nccl.h of that version lies beside it.")


def main() -> None:
    home = os.environ.get("NCCL_HOME")
    library = Path(home, "lib/libnccl.so.2").absolute() if home else library_of_torch()
    if not library.exists():
        sys.exit(f"NCCL_HOME holds no {library}.")
    print(library, headers_of(library), loaded("libtorch_cuda.so") or "", sep="\n")


if __name__ == "__main__":
    main()

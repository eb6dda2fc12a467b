"""The proxy commands that ``mpiexec.hydra -launcher manual`` prints."""

from itertools import pairwise

import msgspec

from preflight.model.mpi import ProxyTerms

LAUNCH = "HYDRA_LAUNCH:"
LAUNCH_END = "HYDRA_LAUNCH_END"

# Those that MPICH 5.0 prints. None of them names a program or a file.
_PASSED_ON = frozenset(
    {"rmk", "launcher", "demux", "pgid", "retries", "usize", "pmi-port"}
    | {"gpus-per-proc", "gpu-subdevs-per-proc"}
)


def terms_of(line: str) -> ProxyTerms:
    """Raises ValueError for a line that is not such a command."""
    words = line.removeprefix(LAUNCH).split()
    if "--control-port" not in words:
        raise ValueError(f"no control port in {line[:200]!r}")
    given = {
        word.removeprefix("--"): value for word, value in pairwise(words) if word.startswith("--")
    }
    port = int(given.get("control-port", "").rpartition(":")[2])
    options = {name: value for name, value in given.items() if name in _PASSED_ON}
    try:
        return msgspec.convert({"port": port, "options": options}, ProxyTerms)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error} in {line[:200]!r}") from error


def proxy_arguments(terms: ProxyTerms, launcher_host: str, proxy_id: int) -> list[str]:
    if unknown := terms.options.keys() - _PASSED_ON:
        raise ValueError(f"a proxy is never given --{min(unknown)}")
    options = [word for name, value in terms.options.items() for word in (f"--{name}", value)]
    control = f"{launcher_host}:{terms.port}"
    return ["--control-port", control, *options, "--proxy-id", str(proxy_id)]

"""A run of ``all_reduce_perf_mpi`` under MPICH's Hydra, with proxies that preflight starts."""

from typing import Annotated

from msgspec import Meta

from preflight.model.benchmark import Benchmark
from preflight.model.record import Record

Option = Annotated[str, Meta(pattern=r"^[a-z][a-z-]{0,40}\Z")]
Value = Annotated[str, Meta(pattern=r"^(-?[0-9]{1,10}|[a-z]{1,16})\Z")]


class ProxyTerms(Record, kw_only=True):
    """What the launcher asks of every proxy. Neither its path nor its address is among them."""

    port: Annotated[int, Meta(ge=1, le=65535)]
    options: Annotated[dict[Option, Value], Meta(max_length=32)]


class LauncherState(Record, kw_only=True):
    exit_code: int | None = None
    """None while it runs."""
    benchmark: Benchmark | None = None
    printed: tuple[str, ...] = ()
    """Its last lines."""


class ProxyState(Record, kw_only=True):
    exit_code: int | None = None
    started_ranks: bool = False
    printed: tuple[str, ...] = ()

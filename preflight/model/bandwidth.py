"""What the bandwidth checks measure. Bandwidths are in GB/s."""

from preflight.model.details import SweepPoint
from preflight.model.record import Record, Word
from preflight.model.results import Finding


class Collective(Word):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"

    def bus_factor(self, ranks: int) -> float:
        """Bus over algorithm bandwidth, from NVIDIA/nccl-tests ``doc/PERFORMANCE.md``."""
        return (2 if self is Collective.ALL_REDUCE else 1) * (ranks - 1) / ranks


class Figure(Record, kw_only=True):
    """One group's bus bandwidth. The largest size is the one that is judged."""

    engine: str
    points: tuple[SweepPoint, ...]
    """By rising size, and never empty."""
    wrong_values: int = 0
    cpu_bound: bool = False
    """The ranks worked or queued for a processor throughout, so the link may be faster."""

    @property
    def busbw(self) -> float:
        return self.points[-1].busbw_gbps

    @property
    def size_bytes(self) -> int:
        return self.points[-1].size_bytes


class Reading(Record):
    """A figure, or else findings that say why there is none. Warnings may come with a figure."""

    figure: Figure | None
    findings: tuple[Finding, ...] = ()


class Trial(Record, kw_only=True):
    """One measurement between two nodes."""

    ends: tuple[str, str]
    figure: Figure
    careful: bool = False
    """A longer one, taken to confirm a doubt."""

    def partner_of(self, host: str) -> str:
        return self.ends[1] if host == self.ends[0] else self.ends[0]

"""What is known about a check before it runs."""

from preflight.model.record import Record

STAGES = (
    "gpu",
    "topology",
    "host",
    "network",
    "rendezvous",
    "peers",
    "mesh",
    "collective",
    "bandwidth",
    "idle",
)
STORE_CHECK = "rendezvous.store"


class CheckOptions(Record, kw_only=True, forbid_unknown_fields=True):
    """The arguments of ``pytest.mark.check``."""

    needs: tuple[str, ...] = ()
    gpu: bool = False
    peers: bool = False
    """It needs two nodes."""
    quick: bool = True
    deadline: float | None = None
    part_of: str | None = None
    """It is no check of its own: it runs on node 0, and reports under this id."""
    before: str | None = None
    """The stage that such a part runs just before. Unset, it runs as soon as all have joined."""


class CheckInfo(Record, kw_only=True):
    id: str
    path: str
    on_cluster: bool
    title: str = ""
    description: str = ""
    options: CheckOptions = CheckOptions()
    builtin: bool = True
    skip_reason: str | None = None
    """Why this run leaves it out."""

    @property
    def stage(self) -> str:
        return self.id.partition(".")[0]

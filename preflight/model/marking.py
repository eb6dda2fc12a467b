"""The config file's ``[marking]`` table."""

from preflight.model.limits import Positive, Share
from preflight.model.record import Record


class MarkingConfig(Record, kw_only=True):
    max_share: Share = 0.25
    """No node is marked if more than this share of the pool would then carry preflight's mark."""
    pool: str | None = None
    """The pool: a label selector on Kubernetes, a partition on Slurm. Nodes outside it are never
    marked. By default it is all nodes with GPUs, or all nodes if a bad one has none."""
    delete_pods: bool = False
    """Kubernetes: also delete the run's pods on a marked node, which a StatefulSet would
    otherwise restart in place."""
    timeout_s: Positive = 30.0
    """How long marking may take in all."""

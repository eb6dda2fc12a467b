"""Compares the nodes' GPU speeds, and loads those that lag once more."""

from preflight.cluster.view import Cluster
from preflight.diagnosis.gpu.compute import Trial, judge_slow_node
from preflight.diagnosis.gpu.speed import slow_nodes
from preflight.model.results import Finding
from preflight.model.settings import Settings
from preflight.model.units import counted
from preflight.probes.gpu_rounds import burn_deadline_s, burn_probe


def compare_speeds(cluster: Cluster, settings: Settings, seconds: float) -> list[Finding]:
    suspects = slow_nodes(cluster.members, cluster.results("gpu.compute"), settings.limits)
    if not suspects:
        return []
    cluster.note(f"loading the GPUs of {counted(len(suspects), 'slow node')} again")
    tasks = [
        (node.host, burn_probe(gpu, settings, seconds))
        for node, _ in suspects
        for gpu in node.facts.gpu.devices
    ]
    answers = iter(cluster.run(tasks, deadline_s=burn_deadline_s(seconds)))
    findings = []
    for node, usual in suspects:
        trials = [Trial(gpu, (next(answers),)) for gpu in node.facts.gpu.devices]
        findings += judge_slow_node(node, trials, usual, settings.limits)
    return findings

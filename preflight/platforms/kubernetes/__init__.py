"""Kubernetes: marking nodes, and checking a pool with one pod on each."""

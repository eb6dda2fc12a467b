"""Slurm: draining nodes."""

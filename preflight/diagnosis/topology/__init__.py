"""Judgements of NCCL's topology and graph files."""

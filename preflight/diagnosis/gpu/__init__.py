"""Judgements of the GPUs."""

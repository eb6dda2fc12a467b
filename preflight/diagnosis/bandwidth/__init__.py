"""Judgements of bandwidth: floors, siblings and who is slow."""

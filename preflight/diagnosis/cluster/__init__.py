"""Judgements across nodes: who met, who differs, and which paths work."""

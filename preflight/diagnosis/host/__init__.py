"""Judgements of a host's resources and settings."""

"""Rounds of probes that a cluster check runs, with the rounds that confirm a suspect."""

"""Runs preflight in a container on each of several hosts, through their Docker engines."""

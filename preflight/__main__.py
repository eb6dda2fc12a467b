"""Lets ``python -m preflight`` stand for the command."""

from preflight.cli.main import main

main()

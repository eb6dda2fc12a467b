"""The checks, a file for each stage. `preflight run` runs them under pytest."""

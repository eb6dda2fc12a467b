"""``preflight pool``: one run over nodes that a scheduler lends, and what is common to all."""

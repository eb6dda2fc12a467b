"""Who the peers are, and how they meet and take steps together."""

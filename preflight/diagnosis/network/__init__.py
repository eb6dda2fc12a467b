"""Judgements of one node's interfaces, name and RDMA ports."""

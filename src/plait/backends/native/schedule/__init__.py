"""Ordering a kernel's scalar expressions into loop nests."""

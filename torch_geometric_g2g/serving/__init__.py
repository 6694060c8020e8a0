"""Attaches new nodes to a transformed graph."""

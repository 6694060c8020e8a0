"""Digests, caches, seeding, module state and argument validation."""

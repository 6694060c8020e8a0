"""Faster ways to the same outputs and gradients, behind one switch."""

"""Numerical building blocks that know nothing about graph learning."""

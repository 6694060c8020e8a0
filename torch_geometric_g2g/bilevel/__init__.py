"""The outer loop and its stages, the processes that share it, and its result."""

"""Atomic files, the stored form of a transform, and every migration."""

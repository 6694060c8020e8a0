"""Makes unmodified PyG models obey edge weights."""

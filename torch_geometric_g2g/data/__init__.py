"""The input graph, pairs and labels, and their conversion from and to PyG data."""

"""One fit from start to end, and prediction with its result."""

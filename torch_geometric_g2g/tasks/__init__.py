"""What one example is: a node, a link, or a whole graph."""

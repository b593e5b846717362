"""Running passes, and the checks between a rewrite and the graph."""

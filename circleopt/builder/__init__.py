"""One way to make each operator and each decomposition. Nothing here changes a graph."""

"""Random graphs, and the promises that every exact pass must keep on them."""

"""Facts about nodes that several passes, targets or importers ask for."""

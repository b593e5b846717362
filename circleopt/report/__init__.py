"""Reports on models: summaries, diffs and HTML pages."""

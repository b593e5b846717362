"""Rewrites that are faster on some devices only."""

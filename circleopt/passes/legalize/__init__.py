"""Equivalents for what a target rejects, and partitioning."""

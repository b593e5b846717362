"""Passes that remove work, and so are no worse on any device."""

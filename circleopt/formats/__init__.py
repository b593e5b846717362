"""Models in and out of files. No index into a file leaves this package."""

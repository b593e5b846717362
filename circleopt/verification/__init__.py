"""Running models on LiteRT, always in a child process."""

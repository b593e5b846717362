"""The built-in targets. docs/targets.md names the source of each."""

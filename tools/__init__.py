"""Maintainers' tools: generators, benchmarks and long test runs."""

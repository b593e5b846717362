"""Fitting a model into a microcontroller: a smaller arena, and less flash."""

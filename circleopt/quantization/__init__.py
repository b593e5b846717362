"""Quantizing a float graph. Nothing here runs a model: `driver/quantize.py` supplies the runs."""

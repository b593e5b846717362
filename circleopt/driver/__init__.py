"""`optimize` and `check`: choosing stages and targets, guarding a run, blaming a pass."""

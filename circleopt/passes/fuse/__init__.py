"""Formulas to operators, and operators into weights."""

"""Pricing a codec cell by cell, beside noise and baselines."""

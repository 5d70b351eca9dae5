"""Corpora, recipes and the files that users write."""

"""Tensors in, tensors out. Nothing here knows of a model or a file."""

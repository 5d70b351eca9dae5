"""Tracing a behaviour to the heads and MLPs that carry it."""

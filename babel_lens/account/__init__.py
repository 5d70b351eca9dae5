"""Pricing a codec cell by cell, and replaying a stored price."""

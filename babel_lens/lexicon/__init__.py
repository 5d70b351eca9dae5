"""Channels' entries, and readings of a text."""

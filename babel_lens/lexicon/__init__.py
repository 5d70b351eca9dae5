"""Channels and their names. `naming` runs the steps that the other modules define."""

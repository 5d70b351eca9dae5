"""Fitting a codec. `compact` runs the steps that the other modules define."""

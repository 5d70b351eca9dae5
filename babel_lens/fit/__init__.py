"""Fitting a codec. `fit` is the job, and `compact` runs the other modules' steps in order."""

"""Fitting a codec. `fit` is the job; `compact` and `paper` run the other modules' steps."""

"""Measuring: the meter, noise floors, baselines and pushes."""

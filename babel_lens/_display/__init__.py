"""Tables and plots, in which users' text stays text."""

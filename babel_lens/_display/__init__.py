"""Tables, plots and pages, in which users' text stays text."""

"""Files, locks, resuming and workers: what every long job needs."""

"""What a job will take in time, memory and disk."""

"""The stored maps: what each boundary reads, and how its state is rebuilt from that."""

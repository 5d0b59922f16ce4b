"""The hardware, and what its kernels and collectives cost in seconds and bytes."""

"""Exact minimisation over arrays of choices, costs and bytes. Nothing here knows of torch."""

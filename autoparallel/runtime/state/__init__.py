"""A parallel module's parameters and buffers, and how they get their first values."""

"""A plan as plain data, its file and its migrations."""

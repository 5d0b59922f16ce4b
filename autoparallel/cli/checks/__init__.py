"""Checks that users run: a captured graph and a parallel module against eager mode, and the installation itself."""

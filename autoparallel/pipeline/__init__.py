"""The schedule of a step that loops over microbatches, on one stage or on several, and its price."""

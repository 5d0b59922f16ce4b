"""Turn a run of forward and backward into an FX graph."""

"""One rank's FX graphs for a schedule."""

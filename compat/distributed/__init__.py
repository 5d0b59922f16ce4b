"""Process groups, collectives and DTensors."""

"""Prove that adding rows or positions to a model's inputs changes neither its outputs nor its gradients."""

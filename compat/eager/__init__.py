"""Helpers for autograd, autocast, modules and memory in eager mode, while a step runs."""

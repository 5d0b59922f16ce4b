"""Autograd, autocast, modules and memory, as they are while a step runs."""

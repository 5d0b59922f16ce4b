"""Capture a model's forward and backward as one graph. Importing this package does not import torch."""

from compat.capture.entry import ROUTES, capture_joint, capture_portable, module_of

__all__ = ["ROUTES", "capture_joint", "capture_portable", "module_of"]

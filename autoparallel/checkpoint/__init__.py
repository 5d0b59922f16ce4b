"""Weights and checkpoints in files: safetensors, Hugging Face's layouts, and folders of checkpoints."""

"""Weights as they lie in files: safetensors, Hugging Face's layouts, and folders of checkpoints."""

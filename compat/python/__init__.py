"""Track the Python around a model's ops, so that each call checks what forward read and repeats what it wrote."""

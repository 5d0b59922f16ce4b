"""The Python around a model's ops. A call checks what forward read, and repeats what it wrote."""

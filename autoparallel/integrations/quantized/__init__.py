"""Frozen weights that bitsandbytes or torchao has quantised, as plain matrices of bytes that any plan can shard."""

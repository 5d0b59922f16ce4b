"""Shard the models of other libraries' training loops, in the place where those would apply DDP."""

"""Load, save and merge the weights of transformers' and peft's models while they are sharded."""

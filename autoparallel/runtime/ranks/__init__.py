"""What the ranks of one module share: their shards, and the consistency checks that keep them in step."""

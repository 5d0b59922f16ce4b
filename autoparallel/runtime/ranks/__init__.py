"""What the ranks of one module share: their meetings, their shards, and the checks that they agree."""

"""What other training libraries need in order to run a sharded model. All use of their private names is here."""

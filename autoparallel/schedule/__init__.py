"""The instructions that a rank runs, the simulator that prices them, and the executor that runs them."""

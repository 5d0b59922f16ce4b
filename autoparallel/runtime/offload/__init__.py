"""Keep frozen weights and the optimizer's state in the host's memory between steps. `schedule/offload/` copies them."""

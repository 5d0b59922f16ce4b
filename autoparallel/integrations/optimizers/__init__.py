"""Stock optimizers whose own step would gather sharded weights, or would not run on them."""

"""The names of the three ops that routed experts become."""

# ROUTE finds where each token's choices go. The other two are all that the experts compute, forward and backward.
ROUTE, EXPERTS, EXPERTS_BACKWARD = "autoparallel::route", "autoparallel::experts", "autoparallel::experts_backward"

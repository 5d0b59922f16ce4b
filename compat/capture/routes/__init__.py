"""The capture routes, one per module. Each has `trace(forward) -> Trace`, and is imported only when it is tried."""

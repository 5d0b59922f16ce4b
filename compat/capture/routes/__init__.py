"""One way of capturing in each module. Each has `trace(forward) -> Trace`, and is imported only when it is tried."""

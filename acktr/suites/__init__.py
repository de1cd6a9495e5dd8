"""What `acktr reproduce` is built from: the suites, their runs, and the reports on them."""

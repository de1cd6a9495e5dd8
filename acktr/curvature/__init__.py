"""What `acktr.kfac` is built from. Import the public names from there."""

"""What the scripts and the tests share. It is not installed."""

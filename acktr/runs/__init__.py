"""The run directory: checkpoints, logs, plots, videos and export."""

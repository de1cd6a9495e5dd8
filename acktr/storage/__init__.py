"""The agent's file, the replay buffer's files, and the run directory with its logs."""

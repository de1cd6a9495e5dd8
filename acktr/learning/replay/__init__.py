"""Learning from a memory of past steps: a Q critic, and an actor that takes natural steps on it."""

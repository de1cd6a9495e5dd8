"""Learning from a memory of past steps: two Q critics, and an actor that takes natural steps on them."""

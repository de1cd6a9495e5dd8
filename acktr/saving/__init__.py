"""The file of a saved agent. docs/file-format.md describes it."""

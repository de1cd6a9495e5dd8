"""Typed settings, and the presets as TOML files. Nothing here imports TensorFlow."""

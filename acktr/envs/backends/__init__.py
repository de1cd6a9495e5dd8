"""The ways of stepping many environments, each a subclass of `Envs`."""

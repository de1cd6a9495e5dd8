"""Writing a run directory while an agent learns. It knows the agent only as `acktr.protocols.Agent`."""

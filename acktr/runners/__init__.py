"""Collecting experience, turning it into returns and advantages, and evaluating."""

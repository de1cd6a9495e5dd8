"""One update of the policy: targets, losses and optimisers."""

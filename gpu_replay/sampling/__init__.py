"""From a sampling call to a plan that a backend runs, and from its tensors to a TensorDict."""

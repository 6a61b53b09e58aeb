"""Gradients and optimizer state that lie on the host, and the operations that use them there."""

"""The forward pass, and its recordings for decode and mixed steps."""

"""Attention to listed tokens: its plan, which the prefill kernel and the merge then follow."""

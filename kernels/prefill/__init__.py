"""Attention for many query tokens a row, and its gradients."""

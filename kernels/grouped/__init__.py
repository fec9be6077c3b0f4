"""Products with experts and with small weights, and the routing of tokens to experts."""

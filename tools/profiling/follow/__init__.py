"""`follow`: the steps of a running program, what they lose time to, and the outputs."""

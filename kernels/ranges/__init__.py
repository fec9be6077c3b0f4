"""`key_ranges`: a mask that each query is given, and its snapshot in a step's plan."""

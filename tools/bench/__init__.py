"""`stepgraph bench`. It needs NumPy alone; peers join in when they are installed."""

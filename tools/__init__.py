"""The command line, and the measuring tools behind it."""

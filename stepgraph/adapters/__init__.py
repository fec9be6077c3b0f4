"""Other libraries' interfaces, served by stepgraph. Import the one you need; all need PyTorch."""

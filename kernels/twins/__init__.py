"""The kernels again in NumPy. Each twin reads the argument struct that its kernel gets."""

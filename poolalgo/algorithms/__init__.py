"""One module for each family of algorithms: its checks, its launches and its NumPy version."""

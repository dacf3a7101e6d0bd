"""Arrays and Vectors: making them, copying them, and bringing them to the host."""

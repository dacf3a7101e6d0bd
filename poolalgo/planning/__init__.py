"""Working out the launches of a call from the types of its operands. Nothing here touches memory or CUDA."""

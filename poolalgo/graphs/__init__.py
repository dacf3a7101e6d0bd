"""Recording calls once, and repeating them on the device."""

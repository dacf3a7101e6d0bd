"""Back ends, streams, the fault record and the compiler."""

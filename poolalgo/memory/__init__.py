"""The pool: its configuration, its upstream of memory, the cache in front of that, and stats."""

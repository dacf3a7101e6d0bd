"""The pool: its configuration, its supply of memory, the cache in front of that, and stats."""

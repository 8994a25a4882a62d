"""MACL's four agents. Each is a module whose buffers are its memory (Eq. 2)."""

"""Questions about a program. None changes it."""

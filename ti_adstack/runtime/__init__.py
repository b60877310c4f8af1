"""Connects launches to the compiler: binds arguments, sizes memory and runs what the back ends made."""

"""Every use of Taichi's private names. The rest of the compiler reaches Taichi through this package or its public API."""

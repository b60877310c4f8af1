"""Every use of Taichi's private names. The rest of the compiler uses this package or Taichi's public API."""

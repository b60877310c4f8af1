"""The CPU back end: iterations of a loop run as the lanes of a vector, on all cores."""

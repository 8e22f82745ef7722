"""The Python API, as it runs in the caller's process."""

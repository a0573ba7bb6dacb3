"""The Python API, on the 9P client."""

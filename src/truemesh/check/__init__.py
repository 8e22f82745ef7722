"""Knowing that a layout is right before launching it: by its types, and by its numbers."""

"""From files to batches: readers, the token cache, packing."""

"""`truemesh plan`: the memory, traffic and speed of each layout, from traces of the real model."""

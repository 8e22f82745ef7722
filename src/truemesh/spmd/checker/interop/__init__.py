"""What `typecheck` adds to the checker, for code that uses torch.distributed, DTensor, or the number of its rank."""

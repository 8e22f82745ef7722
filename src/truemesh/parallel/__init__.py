"""Weight engines, recomputation, compilation and launching. Knows no model family."""

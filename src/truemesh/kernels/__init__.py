"""Local maths: no collective, and no knowledge of the rank."""

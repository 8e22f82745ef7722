"""truemesh's own format, which knows no mesh."""

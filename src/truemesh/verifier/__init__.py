"""`truemesh verify`: a miniature of a recipe, run on its layout and on one device."""

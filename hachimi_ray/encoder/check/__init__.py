"""`hachimi check`: compares our encoder with diffusers."""

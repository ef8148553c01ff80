"""The two CLIP text towers, and the back ends that run them."""

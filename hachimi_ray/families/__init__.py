"""Model families: which text encoders a diffusion model uses, and what it takes from them."""

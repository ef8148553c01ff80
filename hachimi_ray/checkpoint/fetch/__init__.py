"""Downloads a checkpoint from the Hugging Face hub or from object storage to this node."""

"""`encode_dataset` and `read_store`, which return Ray Datasets for use in any pipeline."""

"""The models and LoRAs that requests may name, and which of the models are in memory."""

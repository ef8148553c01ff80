"""ComfyUI nodes that encode prompts on a hachimi server. Copy this folder into ComfyUI's `custom_nodes` folder.

It runs in ComfyUI's environment, so it imports only what ComfyUI has, and nothing else from this package.
"""

from .loaders import CheckpointLoader, ClipLoader, LoraLoader

NODE_CLASS_MAPPINGS = {
    "HachimiCheckpointLoader": CheckpointLoader,
    "HachimiCLIPLoader": ClipLoader,
    "HachimiLoraLoader": LoraLoader,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "HachimiCheckpointLoader": "Load Checkpoint (hachimi)",
    "HachimiCLIPLoader": "Load CLIP (hachimi)",
    "HachimiLoraLoader": "Load LoRA (hachimi)",
}

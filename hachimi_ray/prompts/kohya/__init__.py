"""The dataset config of kohya's sd-scripts, and the captions that it describes."""

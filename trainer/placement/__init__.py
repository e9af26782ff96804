"""Who holds the GPU, and the hand-over of weights."""

"""Read and prepare datasets whose samples are images, sequences or graphs."""

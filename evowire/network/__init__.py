"""Trained networks: their predictions, their sizes and their conversion to Keras."""

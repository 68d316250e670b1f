"""The generation loop, its objectives and the front."""

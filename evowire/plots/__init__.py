"""Plot functions. Each draws on the Matplotlib axes `ax`, or on new axes if `ax` is None."""

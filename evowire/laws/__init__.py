"""Laws: closed formulas in raw units, their search, and their form as a network."""

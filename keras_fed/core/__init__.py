"""Plain data and small tools that all other packages share. Not public."""

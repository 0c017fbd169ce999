"""What happens on a client: ids out, rows in, local steps, update out. Not public."""

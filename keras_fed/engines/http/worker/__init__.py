"""A site's side: a worker that dials out to a store."""

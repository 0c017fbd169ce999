"""A site's side: a worker that connects to a store and does its tasks."""

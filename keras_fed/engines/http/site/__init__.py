"""A standing site: the service that `keras-fed site` runs. It gets each run's model from the store."""

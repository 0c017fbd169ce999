"""What a store keeps and shows of a study: the record of runs and events, and the routes for its operators."""

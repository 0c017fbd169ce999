"""The statistics of `kf.describe`: what one client shows of its columns, and how clients are pooled."""

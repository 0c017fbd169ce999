"""Reads clients from CSV and Parquet files. It needs pyarrow, and so is imported only when a file is read."""

"""Reading text files, and writing folders and shards safely."""

"""`mlxq serve`: OpenAI's API, through mlx-lm's server."""

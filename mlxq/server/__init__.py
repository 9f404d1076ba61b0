"""`mlxq serve`: OpenAI's and Anthropic's APIs, over one engine that batches requests."""

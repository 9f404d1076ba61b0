"""How a model marks its reasoning and tool calls: reading them, writing them and forcing them."""

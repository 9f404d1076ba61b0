"""Pictures, and chats about them as a model's tokens. All of it needs the `vision` extra."""

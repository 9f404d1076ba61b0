"""Tokenizers of other formats, turned into tokenizer.json."""

"""Tokenizers, and files of token ids."""

"""Conversations: the `formats` that they come in, the `template` that makes text of one, and `marking` its targets."""

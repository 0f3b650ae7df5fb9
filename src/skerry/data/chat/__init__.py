"""Conversations, from a file's row to the text that is trained on.

`formats` and `messages` read a row. A `template` makes text of it, in the `renderer`'s process, and its `dialect` says
in which form it takes each part. `replies` finds the targets, and `omissions` what was left out. `marking` joins those.
"""

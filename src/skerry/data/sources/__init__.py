"""From what `data.train` and `data.val` say to lists of files."""

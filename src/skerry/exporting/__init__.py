"""Handing a checkpoint's `model`, or its `adapter`, over to other tools, with a `card`, at some `destination`."""

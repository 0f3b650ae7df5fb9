"""The `data` section."""

from pydantic import PositiveInt

from skerry.config.section import Section


class DataConfig(Section):
    """What to train on, and how it is cut into rows."""

    train: str = "builtin"
    """A file, glob, folder, prepared folder, Hub id, `random` or `builtin`."""
    val: str | None = None
    """Validation data, in the same forms."""
    tokenizer: str | None = None
    """A Hub id, a folder or `bytes`. Unset, the model's own, or `bytes` for a preset."""
    seq_len: PositiveInt = 1024
    """Tokens in a row."""
    batch_size: PositiveInt = 8
    """Rows a step on this island."""
    micro_batch_size: PositiveInt | None = None
    """Rows that a rank computes at once. Unset, its whole share."""
    doc_mask: bool = True
    """Keep attention inside each document."""

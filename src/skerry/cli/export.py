"""Write a run's model for transformers to load, with its tokenizer and a model card. LoRA's adapters are merged in.

For a run of several islands it writes the global weights.
"""

import logging

from skerry.cli.arguments import Parser, add_model_arguments, amount
from skerry.cli.messages import messages_shown
from skerry.cli.stores import weights_in
from skerry.errors import InputError
from skerry.storage.bucket import folder_of

log = logging.getLogger(__name__)


def export(
    where: str,
    out: str,
    *,
    step: int | None,
    best: bool,
    adapter: bool,
    dtype: str | None,
    shard_gb: float | None,
    public: bool,
    base: str | None,
    trust_remote_code: bool,
) -> int:
    """Returns the step that it has exported."""
    from skerry.checkpoint.load.checkpoint import open_checkpoint
    from skerry.checkpoint.load.trained import TrainedModel
    from skerry.exporting.adapter import check_has_adapter, export_adapter
    from skerry.exporting.card import base_note
    from skerry.exporting.destination import destination
    from skerry.exporting.model import export_model
    from skerry.parallel.device import DTYPES

    if dtype not in (None, *DTYPES):
        raise InputError(f"there is no dtype {dtype!r}. Use {', '.join(DTYPES)}.")
    if adapter and shard_gb is not None:
        raise InputError("an adapter is one file, so --shard-gb does nothing with --adapter. Remove it.")
    place = destination(out, public)
    local = folder_of(out)
    with weights_in(where, step, best, trust_remote_code, beside=local.parent if local else None) as checkpoint:
        model = TrainedModel(open_checkpoint(checkpoint), trust_remote_code, base)
        if adapter:
            check_has_adapter(model)
        with place as folder:
            if adapter:
                export_adapter(model, folder, DTYPES[dtype or "fp32"])
            else:
                export_model(
                    model, folder, DTYPES[dtype] if dtype else None, 1e9 * (5 if shard_gb is None else shard_gb)
                )
    if note := base_note(model, adapter):
        log.info("%s", note)
    return model.saved.step


@messages_shown()
def main(argv: list[str]) -> int:
    parser = Parser("export", __doc__)
    add_model_arguments(parser, takes_any_model=False)
    parser.add_argument(
        "--out", required=True, metavar="DIR | URL", help="a folder; an s3://, gs:// or az:// URL; or hf://USER/NAME"
    )
    parser.add_argument("--public", action="store_true", help="let anyone see the repository on the Hub")
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapters alone, as PEFT loads them")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="unset, the pretrained model's, or else fp32")
    parser.add_argument("--shard-gb", type=amount, metavar="GB", help="largest file [5]")
    args = parser.parse_args(argv)
    step = export(
        args.dir,
        args.out,
        step=args.step,
        best=args.best,
        adapter=args.adapter,
        dtype=args.dtype,
        shard_gb=args.shard_gb,
        public=args.public,
        base=args.base,
        trust_remote_code=args.trust_remote_code,
    )
    print(f"Exported step {step} to {args.out}.")
    return 0

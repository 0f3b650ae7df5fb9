"""Write a run's model for transformers to load, with all that its base came with. LoRA's adapters are merged in.

For a run of several islands it writes the global weights.
"""

from pathlib import Path

from skerry.cli.arguments import Parser, add_model_arguments, amount
from skerry.cli.stores import weights_in
from skerry.errors import InputError


def export(
    where: str, out: Path, adapter: bool, dtype: str | None, shard_gb: float | None, base: str | None, trust: bool
) -> int:
    """Returns the step that it has exported."""
    from skerry.checkpoint.export import export_adapter, export_model
    from skerry.checkpoint.store import open_checkpoint
    from skerry.checkpoint.trained import TrainedModel
    from skerry.parallel.device import DTYPES

    if dtype not in (None, *DTYPES):
        raise InputError(f"there is no dtype {dtype!r}. Use {', '.join(DTYPES)}.")
    if adapter and shard_gb is not None:
        raise InputError("an adapter is one file, so --shard-gb does nothing with --adapter. Remove it.")
    chosen = DTYPES[dtype] if dtype else None
    with weights_in(where, trust, beside=out.parent) as folder:
        model = TrainedModel(open_checkpoint(folder), trust, base)
        if adapter:
            export_adapter(model, out, chosen)
        else:
            export_model(model, out, chosen, 5e9 if shard_gb is None else shard_gb * 1e9)
    return model.saved.step


def main(argv: list[str]) -> int:
    parser = Parser("export", __doc__)
    add_model_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapters alone, as PEFT loads them")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="unset, the pretrained model's, or else fp32")
    parser.add_argument("--shard-gb", type=amount, metavar="GB", help="largest file [5]")
    args = parser.parse_args(argv)
    step = export(args.dir, args.out, args.adapter, args.dtype, args.shard_gb, args.base, args.trust_remote_code)
    print(f"Exported step {step} to {args.out}.")
    return 0

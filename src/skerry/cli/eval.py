"""Give a model's loss, perplexity and bits per byte: on its run's validation data, or on --data.val.

With --objective.rewards, or for a run of GRPO, it scores the model's answers. It runs on one device, and takes
model.quantize, the keys for rewards, and the data and compute keys of `skerry train`.
"""

import json

from skerry.cli.arguments import Parser, add_model_arguments
from skerry.cli.messages import messages_shown
from skerry.cli.stores import weights_in
from skerry.errors import InputError

_OF_REWARDS = tuple(f"objective.{key}" for key in ("reward", "max_tokens", "val_prompts", "answers_at_once"))


@messages_shown("skerry.inference", is_aside=True)
def main(argv: list[str]) -> int:
    parser = Parser("eval", __doc__)
    add_model_arguments(parser)
    parser.add_argument("--data", metavar="SOURCE", help="the same as --data.val")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args, flags = parser.parse_with_flags(argv)
    for key, _ in flags:
        if (
            not key.replace("-", "_").startswith(("data.", "compute.", "model.quantize", *_OF_REWARDS))
            or key == "data.train"
        ):
            raise InputError(f"--{key} has no effect on `skerry eval`, which takes --data.val and how to compute.")
    from skerry.inference import ModelLocation, evaluate
    from skerry.metrics.lines import eval_status

    if args.data:
        flags.append(("data.val", args.data))
    with weights_in(args.dir, args.step, args.best, args.trust_remote_code) as where:
        scores = evaluate(ModelLocation(where, args.trust_remote_code, args.base), flags)
    print(json.dumps(scores) if args.json else eval_status(scores))
    return 0

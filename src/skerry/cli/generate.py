"""Sample text from a model, with a KV cache; or with --chat, talk to it.

With --chat and no --prompt, each line of the input is a message, and the model remembers the conversation.
"""

import sys
from collections.abc import Iterator

from skerry.cli.arguments import Parser, add_model_arguments, amount, positive, whole
from skerry.cli.messages import messages_shown
from skerry.cli.stores import weights_in
from skerry.errors import InputError
from skerry.text import printable


def _typed() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _show(text: str) -> None:
    for line in text.split("\n"):
        print(printable(line), flush=True)


@messages_shown("skerry.inference", is_aside=True)
def main(argv: list[str]) -> int:
    parser = Parser("generate", __doc__)
    add_model_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT")
    parser.add_argument("--chat", action="store_true", help="the prompt is a user's message, and the reply is printed")
    parser.add_argument("--system", metavar="TEXT", help="the system message, with --chat")
    parser.add_argument(
        "--tokens",
        "--max-tokens",
        "--max-new-tokens",
        type=positive,
        default=200,
        metavar="N",
        help="most to add [200]",
    )
    parser.add_argument("--temperature", type=amount, default=0.8, help="0 takes the likeliest token [0.8]")
    parser.add_argument("--top-k", type=whole, default=0, metavar="K", help="sample among the K likeliest")
    parser.add_argument("--top-p", type=amount, default=1.0, metavar="P", help="sample within this much probability")
    parser.add_argument("--seed", type=whole, default=0)
    parser.add_argument("--device", default="auto", help="as compute.device")
    args = parser.parse_args(argv)
    if args.system is not None and not args.chat:
        raise InputError("--system is a message of a conversation. Add --chat, or remove it.")

    import transformers

    from skerry.inference import ModelLocation, Sampling, Speaker, load

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sampling = Sampling(args.tokens, args.temperature, args.top_k, args.top_p, args.seed)
    with weights_in(args.dir, args.step, args.best, args.trust_remote_code) as where:
        speaker = Speaker(load(ModelLocation(where, args.trust_remote_code, args.base), args.device), sampling)
    if not args.chat:
        _show(speaker.continued(args.prompt or ""))
        return 0
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    for question in _typed() if args.prompt is None else [args.prompt]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": speaker.reply(messages)})
        _show(messages[-1]["content"])
    return 0

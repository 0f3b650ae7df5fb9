"""Hold a run's log on this machine's disk, for islands that have no bucket. It may be restarted at any time.

With SKERRY_SECRET set, it answers only those who have that secret, and all its traffic is encrypted.
"""

import signal
from contextlib import ExitStack, closing
from pathlib import Path

from skerry.cli.arguments import Parser, amount, local_path
from skerry.config.diloco import join_address, split_address
from skerry.errors import InputError
from skerry.storage.locks import claim

DEFAULT_ADDRESS = "127.0.0.1:29510"
_DISK_TIMEOUT = 30.0


def _parser() -> Parser:
    parser = Parser("coordinator", __doc__)
    add = parser.add_argument
    add("--bind", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="default: %(default)s")
    add("--dir", type=local_path, metavar="DIR", help="where the log is kept; default: runs/coordinator-PORT")
    add(
        "--heartbeat-timeout",
        type=amount,
        default=30.0,
        metavar="SECONDS",
        help="silence after which an island counts as gone; default: %(default)g",
    )
    add("--insecure", action="store_true", help="listen beyond loopback for a run without a secret")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    try:
        host, port = split_address(args.bind)
    except ValueError as error:
        raise InputError(f"--bind {args.bind!r} is not valid: {error}.") from None
    if args.heartbeat_timeout < 1:
        raise InputError("--heartbeat-timeout under 1 s would drop healthy islands. Raise it.")

    from skerry.diloco.transport.client import is_loopback
    from skerry.diloco.transport.secret import VARIABLE, credentials_from
    from skerry.diloco.transport.server import Server, listen, store_routes
    from skerry.storage.bucket import Bucket
    from skerry.storage.folders import check_shared_folder

    credentials = credentials_from(None)
    if not is_loopback(host) and not credentials and not args.insecure:
        raise InputError(
            f"--bind {args.bind} would let anyone who can reach it read and alter the run. Set {VARIABLE} here and "
            "on every island, or pass --insecure."
        )
    endings = {signal.SIGINT, signal.SIGTERM}
    with ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, "Choose another --bind."))
        port = listener.getsockname()[1]
        folder = (args.dir or Path(f"runs/coordinator-{port}")).expanduser()
        claim(folder, "--dir", stack)
        check_shared_folder(folder)
        signal.pthread_sigmask(signal.SIG_BLOCK, endings)  # Before any thread starts, so that none takes them.
        routes = store_routes(Bucket(str(folder), _DISK_TIMEOUT), args.heartbeat_timeout)
        stack.enter_context(closing(Server(listener, routes, credentials)))
        print(f"The coordinator listens on {join_address(host, port)}", flush=True)
        print(f"It keeps the log in {folder}.", flush=True)
        signal.sigwait(endings)
    return 0

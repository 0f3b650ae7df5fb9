"""Turn metrics into one page that needs no network: for an island, a whole run, or several runs side by side."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from skerry.cli.arguments import Parser, local_path, whole
from skerry.cli.stores import is_store, name_of, open_store


def _folders(places: list[str], scratch: Path) -> tuple[list[Path], Callable[[], None]]:
    """A folder for each place, and what brings those that stand for stores up to date."""
    folders = []
    mirrors = []
    for number, place in enumerate(places):
        if is_store(place):
            from skerry.diloco.overview import Mirror

            folders.append(scratch / str(number) / name_of(place))
            mirrors.append(Mirror(open_store(place), folders[-1]))
        else:
            folders.append(Path(place))

    def refresh() -> None:
        for mirror in mirrors:
            mirror.refresh()

    return folders, refresh


def main(argv: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("dirs", nargs="+", metavar="DIR", help="an island's folder, a folder of islands, or a store")
    parser.add_argument("--out", type=local_path, metavar="FILE", help="default: report.html in the first DIR, or here")
    parser.add_argument("--serve", action="store_true", help="keep the page live, on loopback")
    parser.add_argument("--port", type=whole, help="for --serve; unset, any free one")
    args = parser.parse_args(argv)
    if (args.serve and args.out) or (args.port is not None and not args.serve):
        parser.error("--out is for a file, and --port for --serve")
    from skerry import text
    from skerry.report import page, serve, terminal

    with tempfile.TemporaryDirectory() as scratch:
        folders, refresh = _folders(args.dirs, Path(scratch))
        refresh()
        if args.serve:
            with serve.ReportServer(folders, args.port or 0, refresh) as server:
                print(f"The report is at http://127.0.0.1:{server.server_port}/", flush=True)
                server.serve_forever()
        out = args.out or (Path() if is_store(args.dirs[0]) else folders[0]) / "report.html"
        runs = page.write_report(folders, out)
    for run in runs:
        figures = terminal.summary(run) if len(runs) == 1 else terminal.headline(run)
        print(text.printable(run.label))
        print(figures)
    print(f"Wrote {out}.")
    return 0

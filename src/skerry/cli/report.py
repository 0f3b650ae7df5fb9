"""Turn metrics into one page that needs no network: for an island, a whole run, or several runs side by side."""

from pathlib import Path

from skerry.cli.arguments import Parser, whole


def main(argv: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("dirs", nargs="+", type=Path, metavar="DIR", help="an island's folder, or a folder of islands")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: report.html in the first DIR")
    parser.add_argument("--serve", action="store_true", help="keep the page live, on loopback")
    parser.add_argument("--port", type=whole, help="for --serve; unset, any free one")
    args = parser.parse_args(argv)
    if (args.serve and args.out) or (args.port is not None and not args.serve):
        parser.error("--out is for a file, and --port for --serve")
    from skerry import text
    from skerry.report import page, serve, terminal

    if args.serve:
        with serve.ReportServer(args.dirs, args.port or 0) as server:
            print(f"The report is at http://127.0.0.1:{server.server_port}/", flush=True)
            server.serve_forever()
    out = args.out or args.dirs[0] / "report.html"
    runs = page.write_report(args.dirs, out)
    for run in runs:
        figures = terminal.summary(run) if len(runs) == 1 else terminal.headline(run)
        print(text.printable(run.label))
        print(figures)
    print(f"Wrote {out}.")
    return 0

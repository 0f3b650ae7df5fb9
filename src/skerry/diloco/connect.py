from skerry.diloco.terms import check_islands as _c


def check_islands(diloco, spec):
    from skerry.config import Config

    _c(Config(diloco=diloco), spec)

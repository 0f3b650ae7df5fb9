import subprocess
import sys
from pathlib import Path

import pytest

from skerry import InputError
from skerry.cli import COMMANDS, main
from skerry.cli.arguments import Parser
from skerry.config import dump_config, load_config
from skerry.config.reference import keys, markdown
from skerry.config.synonyms import SYNONYMS
from skerry.models.registry import model_spec
from skerry.parallel.mesh import mesh_of

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_flags_beat_a_file_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "run.toml").write_bytes(
        '[run]\r\ndir = "é"\r\nsteps = 5\r\n\r\n[data]\r\nseq-len = 9'.encode(encoding)
    )
    config = load_config(path, [("run.steps", "7"), ("compute.compile", "false"), ("diloco.island", "007")])
    assert (config.run.dir, config.run.steps, config.data.seq_len) == ("é", 7, 9)
    assert (config.compute.compile, config.diloco.island) == (False, "007")
    path.write_text(dump_config(config), encoding="utf-8")
    assert load_config(path).model_dump() == config.model_dump()


def test_a_run_file_in_an_old_encoding_is_refused_at_its_line(tmp_path):
    (path := tmp_path / "run.toml").write_bytes('[run]\ndir = "é"'.encode("cp1252"))
    with pytest.raises(InputError, match=r"line 2 is not UTF-8 text.*Save it as UTF-8"):
        load_config(path)


@pytest.mark.parametrize(
    ("words", "paths", "file"),
    [
        ("b.txt a.jsonl run.toml", ["a.jsonl", "b.txt"], "run.toml"),
        ("data/x data/y runs/first", ["data/x", "data/y"], "runs/first"),
        ("a.dat b.dat s3://bucket/run.dat", ["a.dat", "b.dat"], "s3://bucket/run.dat"),
        ("corpus first", "corpus", "first"),
    ],
)
def test_an_unquoted_glob_is_told_from_the_run_by_names_alone(words, paths, file):
    parser = Parser("train", None)
    parser.add_argument("file")
    args, flags = parser.parse_with_flags(["--data.train", *words.split()])
    assert (args.file, load_config(None, flags).data.sources("train")[0].path) == (file, paths)


def test_all_errors_come_together():
    with pytest.raises(InputError) as error:
        load_config(None, [("optim.lrr", "1"), ("run.steps", "-1"), ("diloco.codec", "zip"), ("data.seq_len", "true")])
    for words in ("Did you mean optim.lr?", "run.steps = -1", "'int4'", "data.seq_len = true"):
        assert words in str(error.value)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--optim.momentum 0.5 --optim.name adamw", "does nothing"),
        ("--diloco.inner_steps 5", "one plain island"),
        ("--diloco.coordinator 127.0.0.1:1 --diloco.bind 0.0.0.0", "SKERRY_SECRET"),
        ("--diloco.coordinator 127.0.0.1:1 --diloco.fragments 40", "or fewer"),
        ("--log.eval_every 5", "data.val"),
        ("--parallel.nproc 3 --parallel.tp 2", "does not fit 3 ranks"),
        ("--parallel.nproc 4 --data.batch_size 2", "without a sequence"),
        ("--data.train no/such/file.txt", "names no data file"),
        ("--steps 5", "run.steps"),
        ("missing.toml", "cannot read"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(flags, words, tmp_path, capsys):
    assert main(["train", "--run.dir", str(tmp_path / "run"), *flags.split()]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_help_and_errors_do_not_import_torch():
    script = f"""
import contextlib, sys
from skerry.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
for flag in ("--optim.lrr=1", "--model.heads=3", "--parallel.tp=3"):
    assert main(["train", "--compute.device=cpu", flag]) == 2
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: skerry") == len(COMMANDS)


def test_the_reference_page_is_the_schemas():
    assert (ROOT / "docs/config.md").read_text() == markdown() + "\n"


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_shipped_configs_fit_their_meshes(path):
    config = load_config(path)
    assert model_spec(config, None).counts.parameters
    assert mesh_of(config, 4 * (config.parallel.nproc or 1)).size


def test_another_trainers_name_for_a_key_gets_ours_as_its_hint():
    assert SYNONYMS.keys() <= keys().keys()
    with pytest.raises(InputError, match=r"Did you mean optim\.lr\?"):
        load_config(None, [("optim.learning_rate", "1")])

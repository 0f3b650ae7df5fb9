"""Recorded environments, and the commands and scripts that are made for each scheduler."""

import shlex
import subprocess

import pytest

from skerry import InputError
from skerry.cli import main
from skerry.launch.hosts import expand_nodelist, read_hostfile
from skerry.launch.placement import find_placement
from skerry.run.worker import _take_place

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=8 SLURM_TASK_PID=1"


def env(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_TASK_PID=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290", None),
        (SRUN, ("srun", 5, 8)),
        (f"{SRUN} SLURM_PTY_PORT=4000", None),
        (f"{SRUN} RANK=1 WORLD_SIZE=4 TORCHELASTIC_RUN_ID=x", ("torchrun", 1, 4)),
        (f"{SRUN} PMI_RANK=20 PMI_SIZE=32 MPI_LOCALNRANKS=4", ("MPICH", 20, 32)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2", ("Open MPI", 1, 2)),
        ("PALS_RANKID=13 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=12 PMI_SIZE=24", ("PALS", 13, 24)),
        ("PALS_RANKID=13 PALS_LOCAL_SIZE=12 PBS_NODEFILE=nodes", ("PALS", 13, 24)),
    ],
)
def test_a_rank_finds_its_place(variables, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes").write_text("x1.hsn\nx1.hsn\nx2.hsn\n")
    place = find_placement(env(variables))
    assert (place and place[:3]) == expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("RANK=1", "WORLD_SIZE is not"),
        ("RANK=4 WORLD_SIZE=4", "does not fit"),
        (f"{SRUN} RANK=0 WORLD_SIZE=8", "SLURM_PROCID says 5"),
    ],
)
def test_conflicts_are_named(variables, words):
    with pytest.raises(InputError, match=words):
        find_placement(env(variables))


def test_node_lists_and_hostfiles(tmp_path):
    assert expand_nodelist("gpu[08-10,12],r[1-2]n[1-1],login") == [
        "gpu08",
        "gpu09",
        "gpu10",
        "gpu12",
        "r1n1",
        "r2n1",
        "login",
    ]
    (path := tmp_path / "hosts").write_bytes("# mine\r\na slots=4\r\n\r\nb:4\r\na".encode("utf-16"))
    assert read_hostfile(path) == ["a", "b"]
    path.write_text("-oProxyCommand=x")
    with pytest.raises(InputError, match="line 1"):
        read_hostfile(path)


def test_dry_runs_print_each_launchers_command(tmp_path, monkeypatch, capsys):
    def printed(*words):
        assert main(["launch", "--dry-run", "--data.train", "random", "--parallel.nproc", "4", *words]) == 0
        return capsys.readouterr().out

    (tmp_path / "nodes").write_text("x1\nx2\nx3\n")
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho mpiexec version 1.2.12 revision\n")
    (tmp_path / "mpiexec").chmod(0o755)
    for name, value in {"PATH": tmp_path, "PBS_NODEFILE": tmp_path / "nodes", "SLURM_CPUS_ON_NODE": 32}.items():
        monkeypatch.setenv(name, str(value))
    assert printed("--spares", "1").startswith("mpiexec -n 8 --ppn 4 --hosts x1,x2 --depth 8 --cpu-bind depth")
    assert printed("--hostfile", str(tmp_path / "nodes"), "--nodes", "2").count("ssh -o BatchMode=yes -- x2") == 4
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-2]")
    assert (
        "srun --nodes=2 --ntasks=8 --ntasks-per-node=4 --nodelist=n1,n2 --cpus-per-task=8 --cpu-bind=cores" in printed()
    )


def test_on_a_login_node_the_jobs_own_cores_and_gpus_count(tmp_path, monkeypatch, capsys):
    (tmp_path / "srun").write_text("#!/bin/sh\necho 4\n")
    (tmp_path / "srun").chmod(0o755)
    for name, value in env(f"PATH={tmp_path} SLURM_JOB_NODELIST=n[1-3] SLURM_JOB_CPUS_PER_NODE=96(x2),64").items():
        monkeypatch.setenv(name, value)
    assert main(["launch", "--dry-run", "--data.train", "random", "--data.batch_size", "12"]) == 0
    assert {"--ntasks=12", "--cpus-per-task=16", "--overlap"} <= set(capsys.readouterr().out.split())


def test_under_pals_a_spare_is_no_part_of_the_size(tmp_path, monkeypatch):
    (tmp_path / "nodes").write_text("x1\nx2\nspare\n")
    for name, value in env(f"PALS_RANKID=5 PALS_LOCAL_SIZE=4 PBS_NODEFILE={tmp_path}/nodes").items():
        monkeypatch.setenv(name, value)
    assert _take_place((), {"size": 8})[:3] == ("PALS", 5, 8)


@pytest.mark.parametrize(
    ("scheduler", "line"), [("pbs", "#PBS -l filesystems=home:flare"), ("slurm", "#SBATCH -C gpu")]
)
def test_a_batch_script_takes_further_directives(scheduler, line, capsys):
    command = ["launch", "--dry-run", "--scheduler", scheduler]
    assert main([*command, f"--directive={line.partition(' ')[2]}"]) == 0
    assert line in capsys.readouterr().out.splitlines()
    assert main([*command, "--directive=-x\ntouch ran"]) == 2


@pytest.mark.parametrize("scheduler", ["slurm", "pbs"])
def test_a_batch_script_keeps_text_as_text(scheduler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "it's $(touch ran) `touch ran`\n#SBATCH --x"
    command = ["launch", "--scheduler", scheduler, "--script", "job.sh", "--time", "02:00:00", "--log.name", name]
    assert main(command) == 0
    script = (tmp_path / "job.sh").read_text()
    assert "02:00:00" in script
    shown = subprocess.check_output(["bash", "-c", script.replace("\nexec ", "\nprintf '%s\\0' ")], text=True).split(
        "\0"
    )
    assert shown[3:7] == ["launch", "--run.time_limit", "110", f"--log.name={name}"]
    assert not (tmp_path / "ran").exists()
    assert main([*command, "--account", shlex.quote(name)]) == 2

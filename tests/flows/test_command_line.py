import json
import subprocess
import sys

import pytest
from sklearn import datasets

from gatewright.flows.cli import COMMANDS, demo, run_command
from gatewright.storage.errors import InputError
from gatewright.storage.wording import setting
from support.cluster import gatewright
from support.images import write_images

NO_OPENCL = """
import importlib.metadata, os
os.environ["OCL_ICD_VENDORS"] = os.path.dirname(__file__)
os.environ.pop("OCL_ICD_FILENAMES", None)
importlib.metadata.files = lambda name: []
"""
WRONG_OPENCL = """
from gatewright.kernels.logistic.plan import KernelPlan
text = KernelPlan.program_text
KernelPlan.program_text = lambda *given: {prefix!r} + text(*given)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    datasets.load_iris(as_frame=True).frame.to_csv(tmp_path / "iris.csv", index=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def here(monkeypatch, capsys):
    """Run a command in this process, which is quicker; returns its exit code and outputs."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gatewright", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ending:
            run_command()
        return ending.value.code, *capsys.readouterr()

    return run


def with_startup_code(folder, code):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    return {"PYTHONPATH": ":".join([str(folder / "site"), *sys.path])}


def test_shard_train_inspect_predict_export(folder, here):
    code, output, _ = here("shard", "iris.csv", "iris.zarr", "--label", "target", "--json")
    assert (code, json.loads(output)["class_counts"]) == (0, [50, 50, 50])
    assert "sepal length (cm)  5.84333" in here("inspect", "iris.zarr")[1]

    trained = gatewright("train", "iris.zarr", "--out", "run", "--test", "iris.csv", "--json")
    summary = json.loads(trained.stdout)
    assert summary["converged"]
    assert summary["rows"] == 150
    assert summary["train_accuracy"] == summary["test_accuracy"] == 146 / 150
    assert summary.keys() >= {"iterations", "objective", "devices", "seconds"}
    assert [line.split()[0] for line in trained.stderr.splitlines()] == [
        "shard",
        "fit",
        "evaluate",
        "report",
    ]
    run = json.loads(here("inspect", "run", "--json")[1])
    assert run.items() >= {k: v for k, v in summary.items() if k != "out"}.items()
    assert run["coef"][2][2] == pytest.approx(2.7235, abs=2e-3)
    assert "Train accuracy 97.33% of 150 rows" in " ".join(here("inspect", "run")[1].split())

    (folder / "new.csv").write_text((folder / "iris.csv").read_text() + "5,3,1,0,7\n" * 50)
    code, output, _ = here("predict", "run", "new.csv", "--out", "p.parquet")
    assert (code, "Accuracy 73.00%" in " ".join(output.split())) == (0, True)
    assert "7 (not in training)  50" in output
    code, output, _ = here("export", "run", "--to", "onnx", "--out", "iris.onnx", "--json")
    exported = json.loads(output)
    assert (code, exported["out"], exported["warnings"]) == (0, "iris.onnx", [])
    assert exported["inputs"][0] == {
        "name": "sepal length (cm)",
        "type": "double",
        "shape": ["rows"],
    }
    assert (folder / "iris.onnx").stat().st_size > 0


def test_shard_and_inspect_take_images_too(folder, here):
    write_images(folder / "photos", 3)
    (folder / "photos/broken.jpg").write_bytes(b"not a picture")
    code, output, _ = here("shard", "photos", "set.zarr", "--preprocess", "none", "--size", 6)
    assert (code, "Images     4 in 1 shard(s)" in output) == (0, True)
    described = json.loads(here("inspect", "set.zarr", "--json")[1])
    assert (described["shape"], described["failed"]) == ([6, 6, 3], 1)
    for command, cause in {
        "shard photos other.zarr --divide-by 2": "--divide-by is for tables",
        "shard iris.csv other.zarr --size 6": "--size is for image files",
        "train photos --out run": "--network facebook/dinov2-small",
        "train set.zarr --out run": "--network facebook/dinov2-small",
    }.items():
        code, _, error = here(*command.split())
        assert (code, cause in error) == (2, True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train iris.csv --out run", "--label"),
        ("train nowhere.csv --out run", "nowhere.csv"),
        ("train iris.csv --label target", "Missing option '--out'"),
        ("train iris.csv --label target --out run --l2 -1", "--l2 -1: Give a finite number"),
        ("train iris.csv --label target --out run --tol nan", "--tol nan"),
        ("train iris.csv --label target --out run --solver adam", "'adam' is not one of"),
        ("train iris.csv --label target --out run --momentum 0.5", "go with --solver bgd"),
        ("train iris.csv --label target --out run --workers 0", "--workers 0"),
        ("train iris.csv --label target --out run --device tpu", "no device 'tpu'"),
        ("train iris.csv --label target --out iris.csv --overwrite", "not a Gatewright run"),
        ("train iris.csv --label target --out run --test-labels x", "goes with --test"),
        ("predict . iris.csv --out p.csv", "is not a run"),
        ("inspect iris.csv", "iris.csv"),
        ("trian", "No such command"),
    ],
)
def test_a_mistake_exits_2_with_one_line_and_writes_nothing(folder, here, command, cause):
    code, output, error = here(*command.split())
    assert (code, output) == (2, "")
    assert cause in error
    assert len(error.strip().splitlines()) == 1
    assert [file.name for file in folder.iterdir()] == ["iris.csv"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(here, command):
    code, output, _ = here(command, "--help")
    assert code == 0
    assert output.startswith(f"Usage: gatewright {command}")


def test_the_help_of_predict_says_which_defaults_come_from_training(here):
    output = " ".join(here("predict", "--help")[1].split())
    assert "or use the mean. Default: as in training." in output


def test_a_message_names_an_argument_as_the_usage_line_does(here, monkeypatch):
    def refuse(*_, **__):
        cause = f"{setting('run')} lacks {setting('label', 'my id')}."
        raise InputError(f"{cause} Give a {setting('client')}.")

    monkeypatch.setattr("gatewright.flows.session.predict", refuse)
    said = here("predict", "run", "new.csv", "--out", "p.csv")[2]
    assert said == "Error: RUN lacks --label 'my id'.\n"


def test_the_demo_suggests_a_command_that_the_shell_can_find(tmp_path, monkeypatch):
    script = tmp_path / "my venv" / "gatewright"
    script.parent.mkdir()
    script.touch(mode=0o755)
    monkeypatch.setattr(sys, "executable", str(script.with_name("python")))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert demo.program() == f"'{script}'"
    monkeypatch.setenv("PATH", str(script.parent))
    assert demo.program() == "gatewright"


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from gatewright.flows.cli import gatewright\n"
        "gatewright.main(sys.argv[1:], standalone_mode=False)\n"
        "heavy = {'numpy', 'prefect', 'distributed', 'pyopencl', 'zarr'} & sys.modules.keys()\n"
        "sys.exit(', '.join(heavy) or 0)"
    )
    for arguments in (["--help"], ["train", "--help"]):
        subprocess.run([sys.executable, "-c", script, *arguments], check=True)


def test_devices_are_tested(here):
    listed = json.loads(here("devices", "--json")[1])["devices"]
    assert listed[0]["kind"] in ("cpu", "gpu")
    assert listed[0]["works"] is True


@pytest.mark.slow
def test_a_script_needs_no_main_guard_or_prefect_and_may_have_its_own_flows_folder(folder):
    (folder / "flows").mkdir()
    (folder / "flows/__init__.py").write_text("raise RuntimeError('the wrong flows')")
    (folder / "script.py").write_text(
        "import sys; from gatewright.flows import train\n"
        "print(train('iris.csv', label='target', workers=2).rows, 'prefect' in sys.modules)\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "150 False\n"


TRAIN = ("train", "iris.csv", "--label", "target", "--out", "run")


def test_without_opencl_numpy_computes_and_says_so(folder):
    environment = with_startup_code(folder, NO_OPENCL)
    result = gatewright(*TRAIN, "--json", env=environment)
    assert json.loads(result.stdout)["devices"] == ["reference (NumPy, float64)"]
    assert 'pip install ".[cpu]"' in result.stderr


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        ("#undef log1p\n#define log1p(x) (x)\n", "computes wrongly"),
        ("#error broken\n", "could not build"),
    ],
)
def test_a_named_device_that_is_broken_fails_the_run(folder, prefix, cause):
    environment = with_startup_code(folder, WRONG_OPENCL.format(prefix=prefix))
    result = gatewright(*TRAIN, "--device", "cpu:0", env=environment)
    message = result.stderr[result.stderr.index("Error: ") :]
    assert result.returncode == 1
    assert message.startswith("Error: cpu:0")
    assert cause in message
    assert len(message.splitlines()) <= 2
    assert not (folder / "run").exists()

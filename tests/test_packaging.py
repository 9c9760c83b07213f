import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT

FOLDERS = {
    "runtime": "callboard",
    "actors": "callboard/actors",
    "messages": "callboard/messages",
    "pytest_callboard": "pytest_callboard",
}


def test_the_wheel_holds_every_source_and_asset_file_and_the_plugin(tmp_path):
    source, expected = tmp_path / "source", set()
    for folder, package in FOLDERS.items():
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
        files = (path for path in (source / folder).rglob("*") if path.is_file())
        expected |= {f"{package}/{path.relative_to(source / folder)}" for path in files}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        [entry_points] = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
        assert b"[pytest11]\ncallboard = pytest_callboard\n" in wheel.read(entry_points)


def test_importing_callboard_loads_nothing_that_only_some_programs_need():
    code = "import sys, callboard; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"pydantic", "rich", "cyclopts", "regex", "xllamacpp", "huggingface_hub"}


def test_the_command_starts_without_an_http_client_or_server():
    code = "import sys, callboard.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"aiohttp", "litestar", "uvicorn"}

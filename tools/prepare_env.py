"""Makes a virtual environment that holds what the named extras of pyproject.toml need.

It sees the packages of the Python that runs this, torch above all, and never changes them. Only
what is still missing is downloaded.
"""

import site
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def create(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if Path(sys.prefix).resolve() == folder.resolve():
        return python
    marker = folder / "made-from"
    if marker.exists() and marker.read_text() == sys.executable:
        return python
    if folder.exists() and not marker.exists():
        sys.exit(f"{folder} exists and was not made by this script. Remove it, or set VENV.")
    venv.create(folder, clear=True, symlinks=True, with_pip=find_spec("pip") is None)
    # --system-site-packages would skip the packages of an enclosing virtual environment.
    outer = [*site.getsitepackages(), *([site.getusersitepackages()] * bool(site.ENABLE_USER_SITE))]
    lines = [str(Path.cwd()), *(f"import site; site.addsitedir({path!r})" for path in outer)]
    own = run(python, "-c", "import site; print(site.getsitepackages()[0])").strip()
    Path(own, "outer.pth").write_text("\n".join(lines) + "\n")
    marker.write_text(sys.executable)
    return python


def requirements(extras: list[str]) -> list[str]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        from pip._vendor import tomli as tomllib
    settings = tomllib.loads(Path("pyproject.toml").read_text())
    project = settings["project"]
    wanted = [name for extra in extras for name in project["optional-dependencies"][extra]]
    return [*settings["build-system"]["requires"], *project["dependencies"], *wanted]


def main() -> None:
    folder, *extras = sys.argv[1:]
    python = create(Path(folder))
    # pip asks no index about what is already installed.
    install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    sys.exit(subprocess.run([*install, *requirements(extras)]).returncode)


if __name__ == "__main__":
    main()

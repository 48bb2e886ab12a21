"""Usage: install.py [EXTRA ...]. Installs this checkout and those extras into .venv, unless it has them."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Belfry needs Python 3.11 or later. To name one: PYTHON=python3.11 ./ops/run")

import fcntl
import hashlib
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINS = ROOT / "ops" / "constraints.txt"
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def stamp(part: str) -> Path:
    return VENV / f"installed-{part}"


def holds(file: Path, content: str) -> bool:
    return file.exists() and file.read_text() == content


def fingerprint() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return hashlib.sha256(f"{project}{PINS.read_text()}".encode()).hexdigest()


def install(extras: list[str]) -> None:
    # An environment holds absolute paths, so it does not survive a move of the checkout.
    if not (PYTHON.exists() and holds(stamp("at"), str(ROOT))):
        run(sys.executable, "-m", "venv", "--clear", VENV)
        stamp("at").write_text(str(ROOT))
    wanted = fingerprint()
    stale = [part for part in ["belfry", *extras] if not holds(stamp(part), wanted)]
    if stale:
        print(f"Installing into {VENV}; later runs skip this.", file=sys.stderr)
        target = f".[{','.join(extras)}]" if extras else "."
        pip = [PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        run(*pip, "install", "--constraint", PINS.relative_to(ROOT), "--editable", target)
        for part in stale:
            stamp(part).write_text(wanted)


def run(*command: str | Path) -> None:
    # Standard input and output belong to the command that the user asked for.
    if subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        sys.exit(f"Could not install Belfry into {VENV}; the reason is above.")


if __name__ == "__main__":
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A second terminal waits for the first one's installation.
        install(sys.argv[1:])

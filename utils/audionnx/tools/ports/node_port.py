"""Install the course's Node.js port (data/node_port) into the cache. See notebook 12."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from audionnx.core.assets import data_path
from audionnx.core.errors import DownloadError
from audionnx.core.files import cache_dir

FILES = ("replay.mjs", "package.json", "package-lock.json")


def install_node_port() -> Path:
    """The path of replay.mjs, beside the onnxruntime-web that npm installs for it once."""
    source = data_path("node_port")
    digest = hashlib.sha256(b"".join((source / name).read_bytes() for name in FILES)).hexdigest()
    target = cache_dir() / "node" / digest[:16]
    npm = shutil.which("npm")
    if not npm or not shutil.which("node"):
        raise DownloadError("Node.js and npm are not installed. Install Node.js 20 or later.")
    if not _is_whole(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            folder = Path(scratch) / "port"
            folder.mkdir()
            for name in FILES:
                shutil.copyfile(source / name, folder / name)
            command = [
                npm,
                "ci",
                "--ignore-scripts",
                "--no-audit",
                "--no-fund",
                "--fetch-retries=0",
            ]
            if os.environ.get("AUDIONNX_OFFLINE") or (
                subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode
            ):
                raise DownloadError(
                    "npm could not fetch onnxruntime-web. Run `audionnx fetch` while online, "
                    f"or copy the folder {target} from a machine that has."
                )
            if not _is_whole(target):
                shutil.rmtree(target, ignore_errors=True)
            try:
                folder.rename(target)
            except OSError:
                if not target.is_dir():  # otherwise another process got there first
                    raise
    return target / "replay.mjs"


def _is_whole(folder: Path) -> bool:
    needed = [*FILES, "node_modules/onnxruntime-web/package.json"]
    return all((folder / name).is_file() for name in needed)

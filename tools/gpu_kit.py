"""Gather what an offline GPU machine lacks into .gpu-kit/: wheels, and a gzipped corpus."""

import argparse
import gzip
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".gpu-kit"
LIMIT = 64 << 20  # For the kit and the checkout together.
# All pure Python. The rivals are pinned because benchmarks/gpu_rivals.py reaches past their defaults.
WHEELS = [
    "liger-kernel==0.8.7",
    "fla-core==0.6.2",
    "cut-cross-entropy==25.1.1",
    "einops",
    "chatterbot-corpus",
    "pysubs2",
    "openpyxl",
    "et-xmlfile",
]


def checkout_bytes() -> int:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def download(folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, "--dest", folder, *WHEELS]).returncode:
        sys.exit("gpu-kit: pip could not download the wheels")


def compress(corpus: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    name = corpus.name.removesuffix(".gz") + ".gz"
    opener = open if name == corpus.name else gzip.open
    with corpus.open("rb") as source, opener(folder / name, "wb") as target:
        shutil.copyfileobj(source, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, help="a file of English pairs to train on there")
    corpus = parser.parse_args().corpus
    if corpus and not corpus.is_file():
        sys.exit(f"gpu-kit: {corpus} is not a file")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "kit")
        download(folder / "wheels")
        if corpus:
            compress(corpus, folder / "corpus")
        total = checkout_bytes() + sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if total > LIMIT:
            sys.exit(f"gpu-kit: {total / 2**20:.1f} MiB in all is over {LIMIT >> 20}; use a smaller corpus")
        shutil.rmtree(KIT, ignore_errors=True)
        shutil.copytree(folder, KIT)
    print(f"{KIT}: {total / 2**20:.1f} MiB with the checkout, of {LIMIT >> 20}")


if __name__ == "__main__":
    main()

"""Unpacks the source of the installed mpi4py. pip would run its build, which needs an MPI."""

import hashlib
import io
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

SHA256 = {"4.1.2": "56860286dc45f20e8821e93cb06669e30462348bf866f685553fa4b712d58d02"}

name, folder = f"mpi4py-{version('mpi4py')}", Path(sys.argv[1])
settings = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
index = ["https://pypi.org/simple", *re.findall(r"\.index-url='(.*)'", settings)][-1]
with urlopen(f"{index.rstrip('/')}/mpi4py/") as page:
    link = urljoin(page.url, re.search(rf'href="([^"#]*{re.escape(name)}\.tar\.gz)', page.read().decode())[1])
archive = urlopen(link).read()
assert hashlib.sha256(archive).hexdigest() == SHA256[version("mpi4py")]
with (
    tempfile.TemporaryDirectory(dir=folder.parent) as work,
    tarfile.open(fileobj=io.BytesIO(archive)) as source,
):
    source.extractall(work)
    Path(work, name).rename(folder)

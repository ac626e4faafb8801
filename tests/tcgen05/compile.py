"""Usage: compile.py MODEL.ptx NVCC ARGUMENTS...

Runs the steps of an nvcc command for sm_100a one by one, and rewrites the PTX before it is assembled. So the
object holds the kernels' own host code, and device code for Hopper.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rewrite import rewrite


def main(model, *command):
    with tempfile.TemporaryDirectory() as folder:
        listing = subprocess.run(
            [*command, "--dryrun", "--keep", f"--keep-dir={folder}"],
            capture_output=True,
            text=True,
            check=True,
        )
        settings = ""
        for step in re.findall(r"(?m)^#\$ (.*)", listing.stderr):
            if setting := re.fullmatch(r"(\w+)=(.*)", step):
                settings += f"export {setting[1]}='{setting[2]}'\n"
                continue
            if step.startswith("-- Filter Dependencies"):  # which only nvcc itself can do
                without_output = command[: command.index("-o")]
                subprocess.run(
                    ["-M" if word == "-MD" else word for word in without_output if word != "-c"], check=True
                )
                continue
            if step.startswith("ptxas"):
                ptx = Path(re.search(r'"([^"]+\.ptx)"', step)[1])
                ptx.write_text(rewrite(ptx.read_text(), Path(model).read_text()))
            if step.startswith(("ptxas", "fatbinary")):
                step = re.sub(r"\b(sm[_=])100a\b", r"\g<1>90a", step)
            if not step.startswith("rm "):
                subprocess.run(settings + step, shell=True, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Trees of /sys and /proc, laid out as mOS and McKernel lay theirs out, with their programs."""

import json
import os
import sys
from pathlib import Path

MCOS = "sys/devices/virtual/mcos/mcos0/sys"
GIB = 1 << 30


class Machines:
    def __init__(self, directory):
        self.directory = directory
        self.path = f"{directory}/bin{os.pathsep}{os.environ['PATH']}"
        script = Path(__file__).with_name("stand_in.py").read_text()
        for program in ("yod", "lwkctl", "mcexec"):
            self.write("bin", {program: f"#!{sys.executable} -IS\n{script}"})
            (directory / "bin" / program).chmod(0o755)

    def write(self, name, files):
        for path, text in files.items():
            file = self.directory / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return self.directory / name

    def linux(self, name, files=None):
        (self.directory / name / "locks").mkdir(parents=True, exist_ok=True)
        return self.write(
            name,
            {
                "calls": "",
                "proc/cmdline": "root=/dev/sda1 ro\n",
                "sys/devices/system/cpu/present": "0-31\n",
                "sys/kernel/mm/transparent_hugepage/enabled": "always [madvise] never\n",
                **(files or {}),
            },
        )

    def mos(self, name, lwkcpus):
        memory = "0:6G,1:6G" if lwkcpus else ""
        files = {
            "version": "0.8\n",
            "lwkcpus": f"{lwkcpus}\n",
            "lwkcpus_reserved": "\n",
            "utility_cpus": "0\n",
            "lwkmem": f"{6 * GIB} {6 * GIB} \n" if lwkcpus else "0 0 \n",
            "lwk_config": f"lwkcpus={lwkcpus} lwkcpu_profile=normal lwkmem={memory}  precise=no\n",
        }
        return self.linux(name, {f"sys/kernel/mOS/{key}": text for key, text in files.items()})

    def mckernel(self, name, online):
        files = {f"{MCOS}/setup_complete": "", f"{MCOS}/devices/system/cpu/online": f"{online}\n"}
        return self.linux(name, files)

    def calls(self, name):
        """Those since it was last asked, less the noise probe's."""
        file = self.directory / name / "calls"
        calls = [json.loads(line) for line in file.read_text().splitlines()]
        file.write_text("")
        return [call for call in calls if not call[-1].endswith("quanta.py")]

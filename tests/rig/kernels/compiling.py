"""`python -m rig.kernels.compiling TABLE ARCHITECTURE` builds every tile of a table, and prints each as JSON."""

import json
import re
import sys

from engine_ext.tuning.compiling import builds_of, faults_of
from quant_methods.kernels.tuning.tiles import Gpu


def _loads_and_products(build):
    """The instructions that read device memory or use the tensor cores."""
    return sorted(set(re.findall(r"\b(?:LDG|\w*MMA)[\w.]*", build.sass)))


def _report_builds(gpu):
    from rig.kernels.kernel_cases import build_cases

    for case_name, case in build_cases(gpu):
        for build in builds_of(case, gpu.architecture):
            yield {
                "case": case_name,
                "kernel": build.name,
                "faults": faults_of(build, gpu.architecture),
                "instructions": _loads_and_products(build),
            }


if __name__ == "__main__":
    table, architecture = sys.argv[1:]
    print(json.dumps(list(_report_builds(Gpu(table, int(architecture), multiprocessors=132)))))

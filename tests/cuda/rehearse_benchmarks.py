"""The GPU benchmarks at tiny sizes, in the interpreter."""

import sys

from benchmarks.gpu.run import main
from tests.cuda.machine import backend, gpu

if __name__ == "__main__":
    sys.exit(main(backend(), gpu()))
